"""Files of token IDs, as consecutive windows or as documents."""

import contextlib
import os
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from raydl.core import arguments, fingerprint, schema
from raydl.core.columns import Columns, Jagged, gather
from raydl.core.schema import Schema
from raydl.data.base import IndexedData
from raydl.data.byte_ranges import ByteRanges, mapped
from raydl.data.chunks import chunk_of
from raydl.errors import ArgumentError, DataError, PathError
from raydl.formats.tokens.layout import document_bounds, holds_tokens, layout_of
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.splits import SplitArgument
from raydl.storage.threads import in_parallel

_MOST_UNUSED = 0.25  # Of all tokens.


class Tokens(BuiltInSource):
    """Windows or documents of `.npy` or `.bin` files of token IDs, as int64 `input_ids`.

    No window reaches into the next file, so fewer than `length` tokens are left at the end of
    each. It is an error if that loses most of the files or over a quarter of the tokens; `Pack`
    joins short files. Local files are mapped, and remote ones are read by range.

    Args:
        paths: As usual, or Megatron's prefixes: the paths without their `.bin`.
        length: Of each window. Without it, each document that Megatron's `.idx` files list is a
            sample, and the source has their `lengths`.
        dtype: Of raw files. A `.npy` header, an llm.c header or a Megatron `.idx` file states it.
        split: A name such as "train", a list of names, or "all". Needed if there are several.

    Example:
        sources.Tokens("tokens/*.bin", length=2048, dtype="uint16")
        sources.Pack(sources.Tokens("corpus_text_document"), length=2048)
    """

    @reads("arrays")
    def __init__(
        self,
        paths: Paths,
        length: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> None:
        length = arguments.optional_integer("length", length, 1)
        stated = None
        if dtype is not None:
            name = schema.dtype_name(dtype)
            stated = np.dtype(name if str(dtype).startswith("torch.") else dtype)
            if not holds_tokens(stated):
                raise ArgumentError(f"dtype must be an integer type that fits int64, not {name}.")
        files = _list_token_files(paths, filesystem, split)
        if length is None:
            super().__init__(DocumentsData(files, stated))
        else:
            super().__init__(WindowsData(files, length, stated))

    @property
    def lengths(self) -> np.ndarray:
        """Each sample's number of tokens, as `Bucketed` takes them."""
        lengths = self._data.lengths_of("input_ids", np.arange(len(self)))
        assert lengths is not None
        return lengths


def _list_token_files(paths: Paths, filesystem: object, split: SplitArgument) -> Listing:
    try:
        return list_files(paths, filesystem, _is_token_file, split)
    except PathError as error:
        prefixes = [paths] if isinstance(paths, str | os.PathLike) else paths
        completed = [f"{str(prefix).removesuffix('.bin')}.bin" for prefix in prefixes]
        try:
            return list_files(completed, filesystem, _is_token_file, split)
        except PathError as second_error:
            # Of several prefixes, the first is likely to be sound.
            raise (second_error if len(prefixes) > 1 else error) from None


def _is_token_file(file: File) -> bool:
    return file.path.endswith((".npy", ".bin"))


class _TokenFiles(IndexedData):
    _starts: np.ndarray  # The first sample of each file, and the end.

    def __init__(self, files: Listing, dtype: np.dtype | None) -> None:
        self.files = files
        files.require_ranges()
        with contextlib.closing(Fetcher()) as fetcher:
            listed = [files[number] for number in range(len(files))]
            self._layouts = in_parallel(partial(layout_of, fetcher, dtype), listed)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def content(self) -> str:
        return " ".join(sorted({each.dtype.name for each in self._layouts if each.tokens}))

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_starts(self) -> np.ndarray:
        return self._starts

    def file_of(self, index: int) -> str:
        return str(self.files[int(chunk_of(self._starts[1:], np.array([index]))[0])])


class DocumentsData(_TokenFiles):
    def __init__(self, files: Listing, dtype: np.dtype | None) -> None:
        super().__init__(files, dtype)
        with contextlib.closing(Fetcher()) as fetcher:
            # One at a time, since an index may have gigabytes.
            bounds = [
                document_bounds(fetcher, files[number], layout)
                for number, layout in enumerate(self._layouts)
            ]
        self._starts = np.cumsum([0, *(len(own) - 1 for own in bounds)])
        self._bounds = np.concatenate(bounds)  # Each file has one more of these than documents.
        self._digest = fingerprint.digest(bounds[0])  # Of one file, so that more can be appended.
        self._token_bytes = np.array([each.dtype.itemsize for each in self._layouts])
        if not len(self):
            raise DataError(f"There are no documents in {files}.")

    def __repr__(self) -> str:
        return f"Tokens({self.files}, {len(self):,} documents)"

    def fingerprint(self) -> str:
        return f"Tokens(documents) of {self.files.fingerprint()}"

    def content(self) -> str:
        return f"{super().content()} with the bounds #{self._digest}"

    def schema(self) -> Schema:
        return {"input_ids": schema.Array("int64", (None,))}

    def lengths_of(self, field: str, indices: np.ndarray) -> np.ndarray | None:
        if field != "input_ids":
            return None
        places = indices + chunk_of(self._starts[1:], indices)
        return self._bounds[places + 1] - self._bounds[places]

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        self._ranges(indices).prefetch(context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        numbers = chunk_of(self._starts[1:], indices).tolist()
        stored = zip(numbers, self._ranges(indices).read(context), strict=True)
        documents = [np.frombuffer(data, self._layouts[number].dtype) for number, data in stored]
        tokens = Jagged.of(np.concatenate(documents, dtype=np.int64), list(map(len, documents)))
        return Columns({"input_ids": tokens}, len(indices))

    def _ranges(self, indices: np.ndarray) -> ByteRanges:
        numbers = chunk_of(self._starts[1:], indices)
        places = indices + numbers
        starts = self._bounds[places] * self._token_bytes[numbers]
        stops = self._bounds[places + 1] * self._token_bytes[numbers]
        return ByteRanges(self.files, numbers, starts, stops)


class WindowsData(_TokenFiles):
    def __init__(self, files: Listing, length: int, dtype: np.dtype | None) -> None:
        super().__init__(files, dtype)
        self._length = length
        self._starts = np.cumsum([0, *(each.tokens // length for each in self._layouts)])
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

    def __repr__(self) -> str:
        return f"Tokens({self.files}, {len(self):,} rows of {self._length:,})"

    def fingerprint(self) -> str:
        return f"Tokens(length={self._length}) of {self.files.fingerprint()}"

    def schema(self) -> Schema:
        return {"input_ids": schema.Array("int64", (self._length,))}

    def lengths_of(self, field: str, indices: np.ndarray) -> np.ndarray | None:
        return np.full(len(indices), self._length) if field == "input_ids" else None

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
        layout = self._layouts[number]
        shape = (layout.tokens // self._length, self._length)
        return np.ndarray(shape, layout.dtype, mapped(self.files[number], context), layout.offset)

    def _spans(self, indices: np.ndarray) -> list[Span]:
        spans = []
        for index, file in zip(indices, chunk_of(self._starts[1:], indices), strict=True):
            offset, dtype, *_ = self._layouts[file]
            size = self._length * dtype.itemsize
            spans.append(
                Span(self.files[file], offset + int(index - self._starts[file]) * size, size)
            )
        return spans
