"""Files of token IDs, as consecutive windows."""

import contextlib
import mmap
import uuid
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from raydl.core import arguments, schema
from raydl.core.columns import Columns, gather
from raydl.core.schema import Schema
from raydl.data.base import IndexedData
from raydl.data.chunks import chunk_of
from raydl.errors import ArgumentError, DataError
from raydl.formats.tokens.layout import holds_tokens, layout_of
from raydl.sources.base import BuiltInSource
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.mapped import map_file
from raydl.storage.splits import SplitArgument
from raydl.storage.threads import in_parallel

_MOST_UNUSED = 0.25  # Of all tokens.


class Tokens(BuiltInSource):
    """Consecutive windows of `.npy` or raw `.bin` files of token IDs, as int64 `input_ids`.

    No window reaches into the next file, so fewer than `length` tokens are left at the end of
    each. It is an error if that loses most of the files or over a quarter of the tokens; `Pack`
    joins short files. Local files are mapped, and remote ones are read by range.

    Args:
        dtype: Of raw files. A `.npy` header, an llm.c header or a Megatron `.idx` file states it.
        split: A name such as "train", a list of names, or "all". Needed if there are several.

    Example:
        sources.Tokens("tokens/*.bin", length=2048, dtype="uint16")
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> None:
        length, stated = arguments.integer("length", length, 1), None
        if dtype is not None:
            name = schema.dtype_name(dtype)
            stated = np.dtype(name if str(dtype).startswith("torch.") else dtype)
            if not holds_tokens(stated):
                raise ArgumentError(f"dtype must be an integer type that fits int64, not {name}.")
        files = list_files(paths, filesystem, _is_token_file, split)
        super().__init__(TokensData(files, length, stated))


def _is_token_file(file: File) -> bool:
    return file.path.endswith((".npy", ".bin"))


class TokensData(IndexedData):
    def __init__(self, files: Listing, length: int, dtype: np.dtype | None) -> None:
        self.files, self._length = files, length
        files.require_ranges()
        with contextlib.closing(Fetcher()) as fetcher:
            listed = [files[number] for number in range(len(files))]
            self._layouts = in_parallel(partial(layout_of, fetcher, dtype), listed)
        self._starts = np.cumsum([0, *(each.tokens // length for each in self._layouts)])
        self._token = uuid.uuid4().hex
        self._stored_dtype = np.result_type(*{each.dtype for each in self._layouts})
        self.wide_dtypes = {"input_ids": np.dtype(np.int64)}
        self._refuse_short_files()

    def _refuse_short_files(self) -> None:
        """No window reaches into the next file, so files of a few windows lose many tokens."""
        counts = [each.tokens for each in self._layouts if each.tokens]
        total = sum(counts)
        unused = total - len(self) * self._length
        short = sum(count < self._length for count in counts)
        if not len(self):
            problem = f"no file of {self.files} has more than {max(counts, default=0):,} tokens"
        elif unused < self._length:  # Joining the files would gain no window.
            return
        elif unused > _MOST_UNUSED * total:
            problem = f"{unused / total:.0%} of the tokens in {self.files} fill no whole window"
        elif 2 * short > len(counts):
            problem = f"{short:,} of the {self.files} are shorter, and would never be read"
        else:
            return
        raise DataError(
            f"length is {self._length:,}, but {problem}. Join the files, or let sources.Pack join "
            'their tokens: Pack(Function(lambda i: {"input_ids": numpy.load(paths[i])}, '
            f"len(paths)), {self._length}). Raw files take numpy.fromfile in place of numpy.load."
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Tokens({self.files}, {len(self):,} rows of {self._length:,})"

    def fingerprint(self) -> str:
        return f"Tokens(length={self._length}) of {self.files.fingerprint()}"

    def content(self) -> str:
        return " ".join(sorted({each.dtype.name for each in self._layouts if each.tokens}))

    def schema(self) -> Schema:
        return {"input_ids": schema.Array("int64", (self._length,))}

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_of(self, index: int) -> str:
        return str(self.files[int(chunk_of(self._starts[1:], np.array([index]))[0])])

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if self.files.store.is_remote:
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        dtype = self._stored_dtype if context.may_narrow else np.int64
        rows = context.buffers_for_reads.empty((len(indices), self._length), dtype)
        files = chunk_of(self._starts[1:], indices)
        if self.files.store.is_remote:
            stored = context.fetcher.read(self._spans(indices))
            for row, (file, data) in enumerate(zip(files.tolist(), stored, strict=True)):
                rows[row] = np.frombuffer(data, self._layouts[file].dtype)
        else:
            for file in np.unique(files).tolist():
                own = np.flatnonzero(files == file)
                windows = self._windows(file, context)
                wanted = indices[own] - self._starts[file]
                if len(own) == len(rows) and windows.dtype == rows.dtype and windows.flags.aligned:
                    gather([windows], wanted, out=rows)
                else:
                    rows[own] = windows[wanted]
                context.fetcher.count_bytes(len(own) * self._length * windows.itemsize)
        return Columns({"input_ids": rows}, len(indices))

    def _windows(self, number: int, context: ReadContext) -> np.ndarray:
        file, (offset, dtype, tokens) = self.files[number], self._layouts[number]
        # Each time, since reading a map whose file has shrunk would end the process.
        context.fetcher.read_one(Span(file, 0, 0))
        mapped = context.remembered((self._token, number), partial(_map, file))
        return np.ndarray((tokens // self._length, self._length), dtype, mapped, offset)

    def _spans(self, indices: np.ndarray) -> list[Span]:
        spans = []
        for index, file in zip(indices, chunk_of(self._starts[1:], indices), strict=True):
            offset, dtype, _ = self._layouts[file]
            size = self._length * dtype.itemsize
            spans.append(
                Span(self.files[file], offset + int(index - self._starts[file]) * size, size)
            )
        return spans


def _map(file: File) -> mmap.mmap:
    assert file.size
    return map_file(file.path, file.size)
