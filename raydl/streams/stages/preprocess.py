"""This stage runs the user's functions, which may change, drop or multiply rows.

The functions keep nothing from one block to the next. So a lane resumes by running them again on
one block, and skipping the rows that it has already delivered.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from raydl.core.columns import Columns, completed
from raydl.core.failure import Failure
from raydl.core.own_generators import OwnGenerators
from raydl.core.user_code import seed_globals
from raydl.errors import DataError, SampleError
from raydl.storage.context import ReadContext
from raydl.streams.cursors import Cursor
from raydl.streams.lineage import UNUSED, Lineage
from raydl.streams.rows import Chunk, Narrow, OnScan, Rows, ignore_scan
from raydl.streams.stages.base import Block, Stage
from raydl.streams.stages.files import with_retries
from raydl.streams.stages.functions import BlockWork, Function, batched, user_objects_of
from raydl.streams.stages.regroup import Regroup

_EMPTY_PASSES_ALLOWED = 3
_EMPTY_PASSES_A_SHARER = 20  # Lanes that divide a tiny file's rows often get none.


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Yields what the functions make of each block, unless they keep none of it.

    Attributes:
        name: The stream, for messages.
        error: Makes the error of a bad row from its ID.
        on_scan: Is told of the bad rows, and, with `counts_rows`, how many rows were read.
        field_names: If given, a row that lacks one of these gets a null.
        sharers: How many lanes divide the rows of the same files.
        spares_torch: Whether to leave torch unimported, and so unseeded, until a function imports
            it. That block is then read and run again.
    """

    blocks: Stage[Block]
    functions: Sequence[Function]
    context: ReadContext
    name: str
    error: Callable[[int, Failure], SampleError]
    on_scan: OnScan = ignore_scan
    counts_rows: bool = True
    field_names: Sequence[str] | None = None
    narrow: Narrow | None = None
    sharers: int = 1
    spares_torch: bool = False
    lineage: Lineage = UNUSED

    def open(self, cursor: Cursor) -> Iterator[Chunk[Cursor]]:
        stage = self.blocks
        sections = sections_of(self.functions)
        for section in sections:
            if section.rows:
                stage = Regroup(stage, section.rows)
            stage = _Apply(stage, section, self, is_last=section is sections[-1])
        for block in stage.open(cursor):
            assert isinstance(block.values, Columns)
            yield Chunk(Rows(block.values, block.ids, block.drawn), block.cursor)


class Section(NamedTuple):
    """Consecutive functions that work on the same blocks. Each section adds a value to cursors."""

    functions: list[Function]
    rows: int | None  # The size of its blocks. The first section takes them as they are read.


def sections_of(functions: Sequence[Function]) -> list[Section]:
    """Begins a new section at each `batched(fn, rows=N)`."""
    sections = [Section([], rows=None)]
    for function in functions:
        if isinstance(function, batched) and function.rows:
            sections.append(Section([], function.rows))
        sections[-1].functions.append(function)
    return sections


class _Apply:
    """Runs one section. Its cursor is a block's, and how many of the resulting rows to skip."""

    def __init__(
        self, blocks: Stage[Block], section: Section, whole: Preprocess, *, is_last: bool
    ) -> None:
        self._blocks = blocks
        self._functions = section.functions
        self._whole = whole
        self._is_last = is_last
        self._counts_rows = whole.counts_rows and section.rows is None
        self._generators = OwnGenerators(user_objects_of(section.functions))

    def open(self, cursor: Cursor) -> Iterator[Block]:
        skipped = cursor[-1] if cursor else 0
        empty_passes = 0
        pass_number = None
        for block in self._blocks.open(cursor[:-1]):
            if block.pass_number != pass_number:
                pass_number = block.pass_number
                empty_passes += 1
            result = self._run_with_retries(block) if len(block.ids) else block
            if len(result.ids) > skipped:
                empty_passes = 0
                yield result._replace(cursor=(*block.cursor, 0)).after(skipped)
            else:
                self._refuse_to_go_on_forever(empty_passes)
            skipped = 0

    def _run_with_retries(self, block: Block) -> Block:
        # A function may have changed rows in place, so a retry reads the block again.
        read_again = (next(self._blocks.open(block.cursor)) for _ in itertools.count())
        tries = itertools.chain([block], read_again)
        whole = self._whole

        def run() -> tuple[Block, list[tuple[int, Failure]]]:
            with_torch = not whole.spares_torch or "torch" in sys.modules
            outcome = self._run(next(tries), with_torch)
            if not with_torch and "torch" in sys.modules:
                return self._run(next(tries), with_torch=True)
            return outcome

        result, failures = with_retries(run, block.read_from, whole.context)
        bad = [whole.error(row_id, failure) for row_id, failure in whole.lineage.reported(failures)]
        if self._counts_rows:
            whole.on_scan(len(block.ids), bad)
        elif bad:
            whole.on_scan(0, bad)
        return result

    def _run(self, block: Block, with_torch: bool) -> tuple[Block, list[tuple[int, Failure]]]:
        whole = self._whole
        undisturbed = partial(self._generators.borrowed, with_torch)
        work = BlockWork(block, whole.context.marker, whole.lineage, undisturbed)
        with self._seeded(block.key, with_torch):
            work.apply(self._functions)
        if not self._is_last:
            return work.result(), work.failures

        result, columns = work.result_as_columns()
        if whole.field_names is not None:
            columns = completed(columns, whole.field_names)
        rows = Rows(columns, result.ids, result.drawn)
        unfit: list[tuple[int, Failure]] = []
        if whole.narrow:
            rows, unfit = rows.without_failures(whole.narrow)
        result = result._replace(values=rows.columns, ids=rows.ids, drawn=rows.drawn)
        return result, work.failures + unfit

    @contextlib.contextmanager
    def _seeded(self, seed: int, with_torch: bool) -> Iterator[None]:
        if not self._functions:
            yield
            return
        with contextlib.ExitStack() as restoring:
            if self._whole.context.shares_process:
                restoring.enter_context(self._generators.borrowed(with_torch))
            seed_globals(seed, with_torch)
            self._generators.seed(seed)
            yield

    def _refuse_to_go_on_forever(self, empty_passes: int) -> None:
        sharers = self._whole.sharers
        allowed = _EMPTY_PASSES_A_SHARER * sharers if sharers > 1 else _EMPTY_PASSES_ALLOWED
        if empty_passes > allowed:
            raise DataError(
                f"A lane of {self._whole.name} found no row in {allowed} passes over its files: "
                "they are empty, or preprocess drops everything. If only some files are like "
                "that, use fewer lanes."
            )
