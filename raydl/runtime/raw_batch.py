"""One step on its way from its readers' replies to the caller: added to, joined, and converted."""

import time
from dataclasses import dataclass, field

from raydl.batching.targets import Converted, Target
from raydl.core.bad_samples import BadSample
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, join
from raydl.order.position import Position
from raydl.order.step_rows import StepRows
from raydl.runtime.delivery import Delivery
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reply


@dataclass(slots=True)
class RawBatch:
    """Holds the readers' rows for a step. Any error is kept until the step's turn comes."""

    at: Position
    after: Position
    rows: dict[int, StepRows] = field(default_factory=dict)  # By reader, if it has any.
    bad: list[BadSample] = field(default_factory=list)
    errors: list[BaseException] = field(default_factory=list)
    seconds: float = 0  # Spent on joining and converting it.
    _pieces: dict[int, Columns] = field(default_factory=dict)  # By reader.
    _is_in_pieces: bool = False
    _joined: tuple[Columns, StepRows] | None = None
    _converted: Converted | None = None

    def add(self, reader: int, reply: Reply, step: int, is_piece: bool) -> None:
        """Takes the reply's step of that number. A piece is only a part of the shard's rows."""
        piece = reply.piece(step)
        self.bad += reply.bad.get(step, ())
        if piece is None:
            if reply.error is not None:
                self.errors.append(reply.error)
                reply.error = None  # A traceback would otherwise lead back to its own error.
            return
        columns, rows = piece
        if len(columns):
            self._pieces[reader] = columns
            self.rows[reader] = rows
            self._is_in_pieces = is_piece
            self._joined = None
            self._converted = None

    def join(self, pipeline: Pipeline, buffers: BufferPool) -> None:
        """Concatenates the readers' pieces, and finishes their collation."""
        if self._joined or self.errors or not self._pieces:
            return
        started = time.perf_counter()
        readers = sorted(self._pieces)
        try:
            rows = StepRows.merge([self.rows[reader] for reader in readers])
            pieces = [self._pieces[reader] for reader in readers]
            if self._is_in_pieces:
                pieces = pipeline.collation.with_same_fields(pieces)
            columns = join(pieces, buffers)
            if self._is_in_pieces and not pipeline.is_finished(columns):
                columns = pipeline.collate(columns, rows, buffers, "joined")
            self._joined = (pipeline.widened(columns, buffers), rows)
        except Exception as error:
            self.errors.append(error)
        self.seconds += time.perf_counter() - started

    def convert(self, pipeline: Pipeline, target: Target, buffers: BufferPool) -> None:
        """Makes the batch that the caller gets, unless it is made already."""
        self.join(pipeline, buffers)
        if self._converted or self.errors or not self._joined:
            return
        started = time.perf_counter()
        columns, rows = self._joined
        try:
            self._converted = target.to_batch(columns.fields, pipeline.attributes(rows), buffers)
        except Exception as error:
            self.errors.append(error)
        self.seconds += time.perf_counter() - started

    def raise_any_error(self) -> None:
        if self.errors:
            del self.errors[1:]
            raise self.errors.pop()  # In no variable, since its traceback holds this frame.

    @property
    def planned_size(self) -> int:
        """The step's real rows on all ranks, as far as its readers know."""
        return next((rows.global_sizes[0] for rows in self.rows.values()), 0)

    def hand_over(self, global_size: int | None) -> Delivery:
        """Returns the converted batch. Only the caller holds its memory then."""
        self.raise_any_error()
        assert self._converted and self._joined
        batch = self._converted.hand_over()
        columns, rows = self._joined
        self._pieces = {}
        self._joined = None
        self._converted = None
        return Delivery(
            batch=batch,
            fields=columns.fields,
            valid=rows.valid,
            rows_by_reader=[rows],
            number=0,
            after=self.after,
            global_size=global_size,
            bad=self.bad,
            transfer_seconds=self.seconds,
        )
