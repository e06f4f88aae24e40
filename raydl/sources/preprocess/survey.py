"""Text has no schema, so a stream learns its fields from some rows when it is built."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from raydl.core.columns import Row, names_in
from raydl.core.variety import Picker, Variety
from raydl.data.traits import Traits
from raydl.errors import RaydlError
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.streams.cursors import Cursor
from raydl.streams.stages.base import Block
from raydl.streams.stages.functions import Function
from raydl.streams.stages.preprocess import Preprocess

_ROWS_A_TRAIT = 2


class Survey(NamedTuple):
    """Describes a stream's rows as they are after its preprocess functions."""

    field_names: tuple[str, ...] = ()  # A row that lacks one of these gets a null.
    integer_fields: tuple[str, ...] = ()
    varied_rows: tuple[Row, ...] = ()

    @classmethod
    def of(
        cls, examples: list[Block], functions: Sequence[Function], stored_names: Sequence[str] = ()
    ) -> Survey:
        """Looks at the examples. `stored_names` are fields that other rows are known to have."""
        rows = _preprocessed(examples, functions=())
        if not rows:
            return cls()
        if functions:
            if Variety.of(rows).is_uniform:  # Then they need not run in this process.
                return cls()
            rows = _preprocessed(copy.deepcopy(examples), functions)  # They may change rows.
            stored_names = ()

        records = [row for row in rows if isinstance(row, dict)]
        nulls = dict.fromkeys([*stored_names, *names_in(records)])
        rows = [nulls | row if isinstance(row, dict) else row for row in rows]
        variety = Variety.of(rows)
        integer_fields = tuple(name for name in nulls if (name,) in variety.integers)
        if variety.is_uniform and not functions:
            return cls(tuple(nulls), integer_fields)
        varied_rows = tuple(filter(Picker(_ROWS_A_TRAIT).accepts, rows))
        return cls(tuple(nulls), integer_fields, varied_rows)

    def traits(self, before: Traits, functions: Sequence[Function]) -> Traits:
        """Returns the stream's traits, given those of the rows that go into its functions."""
        traits = replace(before, varied_rows=self.varied_rows, integer_fields=self.integer_fields)
        traits = replace(traits, clip_fields=())  # The functions must get arrays.
        if not functions:
            return traits
        # They may reconcile types. To see which fields they give, the driver would run them.
        return replace(traits, conflict=None, fields_may_differ=False, can_be_as_returned=False)


class _OneBlock(NamedTuple):
    block: Block

    def open(self, cursor: Cursor) -> Iterator[Block]:
        yield self.block


def _preprocessed(examples: list[Block], functions: Sequence[Function]) -> list[Row]:
    rows: list[Row] = []
    with contextlib.closing(ReadContext(retries=RetryPolicy(0))) as context:
        for block in examples:
            stage = Preprocess(
                blocks=_OneBlock(block),
                functions=functions,
                context=context,
                name=block.read_from,
                error=lambda row_id, failure: failure.of_sample(row_id, None),
                field_names=(),
            )
            with contextlib.suppress(RaydlError):  # A reader will report it, or may succeed.
                for chunk in stage.open(()):
                    rows += chunk.rows.columns.rows()
    return rows
