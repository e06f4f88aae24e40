"""The first stage: a lane's files, as blocks of rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from raydl.core.failure import Failure, is_transient
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import seed_globals
from raydl.errors import RaydlError, SampleError, describe
from raydl.formats.base import Block, Format, Parsed
from raydl.storage.context import ReadContext
from raydl.streams.stages.base import FileCursor

T = TypeVar("T")
ROW_BITS = 40  # A row's ID is its file's number and its own, in one integer.


class FileBlock(NamedTuple):
    parsed: Parsed
    file: int  # Among all the stream's.
    run: int  # The key of this pass's random values.
    cursor: FileCursor


class Files:
    """`pass_of(number)` gives the files of a pass, and its key."""

    def __init__(
        self,
        format: Format,
        pass_of: Callable[[int], tuple[Sequence[int], int]],
        repeat: bool,
        context: ReadContext,
    ) -> None:
        self._format, self._pass_of, self._repeat, self._context = format, pass_of, repeat, context
        self._generators = OwnGenerators(getattr(format, "parse", None))

    def open(self, cursor: FileCursor) -> Iterator[FileBlock]:
        while True:
            files, run = self._pass_of(cursor.pass_number)
            while cursor.file < len(files):
                yield from self._read(files[cursor.file], run, cursor)
                cursor = FileCursor(cursor.pass_number, cursor.file + 1)
            if not self._repeat:
                return
            yield FileBlock(Parsed([], []), 0, run, cursor)  # So that even an empty pass is seen.
            cursor = FileCursor(cursor.pass_number + 1)

    def _read(self, file: int, run: int, cursor: FileCursor) -> Iterator[FileBlock]:
        blocks: Iterator[Block] | None = None

        def parse_next() -> Parsed | None:
            nonlocal blocks
            # An iterator that has raised is dead, so a retry opens the file again.
            opened, blocks = blocks or self._blocks(file, run, cursor.block), None
            is_seeded = self._format.runs_user_code
            with self._generators.borrowed() if is_seeded else contextlib.nullcontext():
                block = next(opened, None)
            parsed, blocks = block and block(), opened
            return parsed

        while parsed := with_retries(parse_next, str(self._format.files[file]), self._context):
            yield FileBlock(parsed, file, run, cursor)
            cursor = cursor._replace(block=cursor.block + 1)

    def _blocks(self, file: int, run: int, start: int) -> Iterator[Block]:
        if not self._format.runs_user_code:
            yield from self._format.blocks(file, self._context.fetcher, start)
            return
        blocks = self._format.blocks(file, self._context.fetcher)
        for number in itertools.count():
            own = key("format", run, file, number)
            seed_globals(own)
            self._generators.seed(own)
            if (block := next(blocks, None)) is None:
                return
            if number >= start:
                yield block


def with_retries(work: Callable[[], T], file: str, context: ReadContext) -> T:
    try:
        return context.retries.retrying(work, file, is_transient)
    except (RaydlError, MemoryError):
        raise
    except Exception as error:
        raise RaydlError(f"Reading {file} failed: {describe(error)}") from error


def row_error(format: Format, row_id: int, failure: Failure) -> SampleError:
    file, number = divmod(row_id, 1 << ROW_BITS)
    return failure.of_sample(number, str(format.files[file]))
