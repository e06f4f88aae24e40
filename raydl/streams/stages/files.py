"""The first stage of a stream of files reads a lane's files, block by block."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from raydl.core.failure import Failure, is_transient
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import seed_globals
from raydl.errors import RaydlError, SampleError, describe
from raydl.formats.base import Format, LazyBlock, Parsed, Stretch
from raydl.storage.context import ReadContext
from raydl.streams.cursors import Cursor
from raydl.streams.history import Past
from raydl.streams.rows import ROW_BITS
from raydl.streams.stages.base import Block, Stage, copied
from raydl.streams.stages.shared_blocks import SharedBlocks

T = TypeVar("T")


class FileCursor(NamedTuple):
    pass_number: int = 0
    file: int = 0  # Among the lane's files of that pass.
    block: int = 0


class Pick(NamedTuple):
    """Keeps one in every `parts` rows of each block."""

    part: int
    parts: int
    from_block: int = 0


class Portion(NamedTuple):
    """A lane's rows of one stretch. Lanes that divide its rows differ only in the last two."""

    stretch: Stretch
    thinning: int = 1
    turn: int = 0  # The picks rotate, so that even a file of one row reaches every lane in turn.
    picks: tuple[Pick, ...] = ()
    first_block: int = 0

    @property
    def is_shared(self) -> bool:
        return any(pick.parts > 1 for pick in self.picks)


class FilePass(NamedTuple):
    """One pass of a lane over its files."""

    portions: Sequence[Portion]  # In the order to read them.
    key: int  # The seed of the pass's random values.


class FileRows(NamedTuple):
    """One block of a file."""

    parsed: Parsed
    stretch: Stretch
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
        past: Past | None = None,
    ) -> None:
        self._format = format
        self._plan_pass = plan_pass
        self._context = context
        self._repeat = repeat
        self._past = past or Past()
        self._generators = OwnGenerators(getattr(format, "parse", None))

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        at = FileCursor(*cursor)
        if self._repeat:
            at = max(at, FileCursor(self._past.first_pass))
        while True:
            plan = self._plan_pass(at.pass_number)
            while at.file < len(plan.portions):
                yield from self._read(plan.portions[at.file], plan.key, at)
                at = FileCursor(at.pass_number, at.file + 1)
            self._past.note_read(*at)
            if not self._repeat:
                return
            # An empty block lets the next stage notice a pass that has no rows.
            yield FileRows(Parsed([], []), Stretch(0, 0), plan.key, at)
            at = FileCursor(at.pass_number + 1)

    def _read(self, portion: Portion, pass_key: int, at: FileCursor) -> Iterator[FileRows]:
        at = at._replace(block=max(at.block, portion.first_block))
        opened: Iterator[Parsed] | None = None

        def parse_next() -> Parsed | None:
            nonlocal opened
            blocks = opened or self._parsed_blocks(portion, pass_key, at.block)
            opened = None  # An iterator that has raised is dead, so a retry opens the file again.
            with self._user_generators():
                parsed = next(blocks, None)
            opened = blocks
            return parsed

        read_from = str(self._format.files[portion.stretch.file])
        while parsed := with_retries(parse_next, read_from, self._context):
            following = at._replace(block=at.block + 1)
            self._past.note_read(*following)
            yield _picked(FileRows(parsed, portion.stretch, pass_key, at), portion)
            at = following

    def _parsed_blocks(self, portion: Portion, pass_key: int, start: int) -> Iterator[Parsed]:
        format = self._format
        open_at = partial(self._open, portion, pass_key)
        if not portion.is_shared:
            return (parse() for parse in open_at(start))
        shared: SharedBlocks = self._context.shared.setdefault(format.files, SharedBlocks())
        name = (portion.stretch, portion.thinning, pass_key if format.runs_user_code else None)
        return shared.blocks(name, open_at, start)

    def _user_generators(self) -> contextlib.AbstractContextManager[None]:
        if self._format.runs_user_code:
            return self._generators.borrowed()
        return contextlib.nullcontext()

    def _open(self, portion: Portion, pass_key: int, start: int) -> Iterator[LazyBlock]:
        """Yields the blocks from number `start` on, not yet parsed."""
        stretch = portion.stretch
        if not self._format.runs_user_code:
            thin = self._format.thinned(portion.thinning)
            yield from thin.blocks_of(stretch, self._context.fetcher, start)
            return
        # A user's format cannot skip, so it reads the earlier blocks again, with the same seeds.
        blocks = self._format.blocks(stretch.file, self._context.fetcher)
        for number in itertools.count():
            seed = key("format", pass_key, stretch.place, number)
            seed_globals(seed)
            self._generators.seed(seed)
            if (parse := next(blocks, None)) is None:
                return
            if number >= start:
                yield parse


def _picked(block: FileRows, portion: Portion) -> FileRows:
    """Keeps the lane's own rows, and gives them a seed of their own."""
    parsed = block.parsed
    pass_key = block.pass_key
    rows = range(len(parsed.numbers))
    turn = portion.turn + block.cursor.block
    for part, parts, from_block in portion.picks:
        if block.cursor.block >= from_block:
            rows = rows[(part + turn) % parts :: parts]
            turn //= parts
            pass_key = key(pass_key, part)
    if portion.is_shared:
        parsed = parsed.pick(rows)
        if isinstance(parsed.rows, list):  # Later passes get the same block.
            parsed = parsed._replace(rows=list(map(copied, parsed.rows)))
    return block._replace(parsed=parsed, pass_key=pass_key)


class FileBlocks:
    """Gives the blocks of files the IDs and seeds that `Preprocess` needs."""

    def __init__(self, files: Stage[FileRows], format: Format) -> None:
        self._files = files
        self._format = format

    def open(self, cursor: Cursor) -> Iterator[Block]:
        return (as_block(rows, self._format) for rows in self._files.open(cursor))


def as_block(rows: FileRows, format: Format) -> Block:
    file, place, grains = rows.stretch
    seed = key("preprocess", rows.pass_key, place, rows.cursor.block)
    return Block(
        values=rows.parsed.rows,
        ids=rows.parsed.numbers_as_array() + (file << ROW_BITS),
        cursor=tuple(rows.cursor),
        key=key(seed, grains.start) if grains else seed,
        read_from=str(format.files[file]),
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
    return failure.of_sample(format.true_number(file, number), str(format.files[file]))
