"""One step between its readers' replies and the caller."""

import time
from dataclasses import dataclass, field

from raydl.batching.targets import Converted, Target
from raydl.core.bad_samples import BadSample
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, join
from raydl.order.position import Position
from raydl.order.step_rows import StepRows
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reply


@dataclass(slots=True)
class RawBatch:
    """An error in any part of it is kept until the step's turn comes."""

    at: Position
    after: Position
    rows: dict[int, StepRows] = field(default_factory=dict)  # By reader, if it has any.
    bad: list[BadSample] = field(default_factory=list)
    errors: list[BaseException] = field(default_factory=list)
    seconds: float = 0  # Spent on joining and converting it.
    _pieces: dict[int, Columns] = field(default_factory=dict)
    _in_pieces: bool = False
    _joined: tuple[Columns, StepRows] | None = None
    _converted: Converted | None = None

    def add(self, reader: int, reply: Reply, step: int, in_pieces: bool) -> None:
        piece = reply.piece(step)
        self.bad += reply.bad.get(step, ())
        if piece is None and reply.error is not None:
            self.errors.append(reply.error)
            reply.error = None  # A traceback would otherwise lead back to its own error.
        elif piece and len(piece[0]):
            self._pieces[reader], self.rows[reader] = piece
            self._in_pieces = in_pieces
            self._joined = self._converted = None

    def join(self, pipeline: Pipeline, pool: BufferPool) -> None:
        if self._joined or self.errors or not self._pieces:
            return
        started, readers = time.perf_counter(), sorted(self._pieces)
        try:
            rows = StepRows.merge([self.rows[reader] for reader in readers])
            pieces = [self._pieces[reader] for reader in readers]
            if self._in_pieces:
                pieces = pipeline.collation.with_same_fields(pieces)
            columns = join(pieces, pool)
            if self._in_pieces and not pipeline.collation.is_finished(columns):
                columns = pipeline.collate(columns, rows, pool, "joined")
            self._joined = columns, rows
        except Exception as error:
            self.errors.append(error)
        self.seconds += time.perf_counter() - started

    def convert(self, pipeline: Pipeline, target: Target, pool: BufferPool) -> None:
        self.join(pipeline, pool)
        if self._converted or self.errors or not self._joined:
            return
        started, (columns, rows) = time.perf_counter(), self._joined
        try:
            self._converted = target.to_batch(columns.fields, pipeline.attributes(rows), pool)
        except Exception as error:
            self.errors.append(error)
        self.seconds += time.perf_counter() - started

    def raise_any_error(self) -> None:
        if self.errors:
            del self.errors[1:]
            raise self.errors.pop()  # In no variable, since its traceback holds this frame.

    def hand_over(self) -> tuple[object, Columns, StepRows]:
        """The batch, its columns and its rows. From here on, only the caller holds its memory."""
        self.raise_any_error()
        assert self._converted and self._joined
        result = self._converted.hand_over(), *self._joined
        self._pieces, self._joined, self._converted = {}, None, None
        return result
