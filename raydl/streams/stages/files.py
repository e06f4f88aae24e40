"""The first stage of a stream of files reads a lane's files, block by block."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from raydl.core.failure import Failure, is_transient
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import seed_globals
from raydl.errors import RaydlError, SampleError, describe
from raydl.formats.base import Format, Parsed
from raydl.storage.context import ReadContext
from raydl.streams.cursors import Cursor
from raydl.streams.rows import ROW_BITS
from raydl.streams.stages.base import Block, Stage

T = TypeVar("T")


class FileCursor(NamedTuple):
    pass_number: int = 0
    file: int = 0  # Among the lane's files of that pass.
    block: int = 0


class FilePass(NamedTuple):
    """One pass of a lane over its files."""

    files: Sequence[int]  # Their numbers among all the stream's files, in the order to read them.
    key: int  # The seed of the pass's random values.


class FileRows(NamedTuple):
    """One block of a file."""

    parsed: Parsed
    file: int  # Among all the stream's files.
    pass_key: int
    cursor: FileCursor


class Files:
    """Reads the files that `plan_pass` gives for each pass."""

    def __init__(
        self,
        format: Format,
        plan_pass: Callable[[int], FilePass],
        context: ReadContext,
        *,
        repeat: bool = False,
    ) -> None:
        self._format = format
        self._plan_pass = plan_pass
        self._context = context
        self._repeat = repeat
        self._generators = OwnGenerators(getattr(format, "parse", None))

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        at = FileCursor(*cursor)
        while True:
            files, pass_key = self._plan_pass(at.pass_number)
            while at.file < len(files):
                yield from self._read_file(files[at.file], pass_key, at)
                at = FileCursor(at.pass_number, at.file + 1)
            if not self._repeat:
                return
            # An empty block lets the next stage notice a pass that has no rows.
            yield FileRows(Parsed([], []), 0, pass_key, at)
            at = FileCursor(at.pass_number + 1)

    def _read_file(self, file: int, pass_key: int, at: FileCursor) -> Iterator[FileRows]:
        opened: Iterator[Callable[[], Parsed]] | None = None

        def parse_next() -> Parsed | None:
            nonlocal opened
            blocks = opened or self._open_file(file, pass_key, at.block)
            opened = None  # An iterator that has raised is dead, so a retry opens the file again.
            with self._user_generators():
                parse = next(blocks, None)
            parsed = parse() if parse else None
            opened = blocks
            return parsed

        while parsed := with_retries(parse_next, str(self._format.files[file]), self._context):
            yield FileRows(parsed, file, pass_key, at)
            at = at._replace(block=at.block + 1)

    def _user_generators(self) -> contextlib.AbstractContextManager[None]:
        if self._format.runs_user_code:
            return self._generators.borrowed()
        return contextlib.nullcontext()

    def _open_file(self, file: int, pass_key: int, start: int) -> Iterator[Callable[[], Parsed]]:
        """Yields the blocks from number `start` on, not yet parsed."""
        if not self._format.runs_user_code:
            yield from self._format.blocks(file, self._context.fetcher, start)
            return
        # A user's format cannot skip, so it reads the earlier blocks again, with the same seeds.
        blocks = self._format.blocks(file, self._context.fetcher)
        for number in itertools.count():
            seed = key("format", pass_key, file, number)
            seed_globals(seed)
            self._generators.seed(seed)
            if (parse := next(blocks, None)) is None:
                return
            if number >= start:
                yield parse


class FileBlocks:
    """Gives the blocks of files the IDs and seeds that `Preprocess` needs."""

    def __init__(self, files: Stage[FileRows], format: Format) -> None:
        self._files = files
        self._format = format

    def open(self, cursor: Cursor) -> Iterator[Block]:
        return (as_block(rows, self._format) for rows in self._files.open(cursor))


def as_block(rows: FileRows, format: Format) -> Block:
    return Block(
        values=rows.parsed.rows,
        ids=rows.parsed.numbers_as_array() + (rows.file << ROW_BITS),
        cursor=tuple(rows.cursor),
        key=key("preprocess", rows.pass_key, rows.file, rows.cursor.block),
        read_from=str(format.files[rows.file]),
        pass_number=rows.cursor.pass_number,
        nulls=format.nulls,
    )


def with_retries(work: Callable[[], T], read_from: str, context: ReadContext) -> T:
    """Tries again after a fault of the disk or network. Any other error names what was read."""
    try:
        return context.retries.retrying(work, read_from, is_transient)
    except (RaydlError, MemoryError):
        raise
    except Exception as error:
        raise RaydlError(f"Reading {read_from} failed: {describe(error)}") from error


def row_error(format: Format, row_id: int, failure: Failure) -> SampleError:
    file, number = divmod(row_id, 1 << ROW_BITS)
    return failure.of_sample(number, str(format.files[file]))
