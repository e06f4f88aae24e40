"""Everything that decides what a step's batch holds."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from raydl.batch import Attributes
from raydl.batching.collation import Collation, Phase
from raydl.batching.stacking import Mismatch
from raydl.core import arguments, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.tree import Tree
from raydl.core.user_code import seed_globals
from raydl.core.variety import Variety
from raydl.data.base import typical
from raydl.errors import ArgumentError, DataError
from raydl.imaging.lazy_image import Render
from raydl.imaging.stacks import Stacks
from raydl.order.base import Order
from raydl.order.step_rows import StepRows
from raydl.runtime import sample_rates
from raydl.runtime.widening import transformed_examples
from raydl.storage.pickling import MapsByPath
from raydl.transforms.chain import Chain
from raydl.transforms.internal.context import SamplePlace


def _working_folder() -> str | None:
    with contextlib.suppress(FileNotFoundError):  # It has been deleted.
        return os.getcwd()
    return None


@dataclass
class Pipeline(MapsByPath):
    order: Order
    chain: Chain
    collation: Collation
    meta: tuple[str, ...]
    max_error_rate: float | None  # None if a bad sample is an error.
    usual_fields: frozenset[str] = frozenset()  # A transformed sample with fewer is a bad one.
    lazy_fields: frozenset[str] = frozenset()  # As in `ReadContext`.
    working_folder: str | None = field(default_factory=_working_folder)  # For users' own paths.

    @cached_property
    def gpu_obstacle(self) -> str | None:
        """Unless there are JPEGs to decode, which could stay on a GPU from then on."""
        if not self.chain.decodes:
            return "no step decodes images"
        decoded = self.chain.decoded_for_good()
        if not (decoded and all(map(self.collation.only_stacks, decoded))):
            return "a step or a collator needs the pixels on the CPU"
        if not self.chain.decodes_jpegs(self.order.data.example()):
            return "the first sample has no JPEG that a GPU could decode"
        return None

    def user_objects(self) -> list[object]:
        """Returns the user's datasets and functions, those of the source first."""
        return [
            *self.order.data.user_objects(),
            *self.chain.user_objects,
            *self.collation.user_objects,
        ]

    def check(self) -> None:
        """Refuse steps that do not fit the source's samples, before any batch is read."""
        data = self.order.data
        if data.traits.conflict and not self.chain.transforms:
            raise DataError(data.traits.conflict)
        self.collation.is_of_text = data.traits.untyped_values
        is_direct = data.traits.can_be_as_returned and not (self.chain.transforms or self.meta)
        self.collation.as_returned = is_direct and self.collation.function is not None
        self.collation.is_sparse = data.traits.missing_is_null
        has_steps = self.chain.transforms or self.meta or self.collation.collators
        if not (has_steps or data.traits.fields_may_differ or data.traits.varied_rows):
            return
        stored = fields = data.schema()
        if fields is not None:
            self.lazy_fields = self.chain.lazy_fields(fields)
            fields = self.chain.check(fields, data.example)
        sample_rates.learn(self.chain, data)
        examples = []
        if data.traits.untyped_values and not self.collation.function:
            examples = transformed_examples(data, stored, self.chain)
            self.collation.variety = Variety.of(examples)
        if fields is None:
            return
        if isinstance(fields, dict) and not self.collation.function:
            if data.traits.missing_is_null:
                fields = _with_fields_of(examples, fields)
                self.collation.surveyed_fields = [*fields, *self.meta]
            elif data.traits.fields_may_differ:
                self.usual_fields = frozenset(fields)
        self.collation.check(fields)
        if isinstance(fields, dict) and (taken := [name for name in self.meta if name in fields]):
            raise ArgumentError(f"meta would overwrite the samples' own field {taken[0]!r}.")

    def transform(
        self,
        samples: Columns,
        keys: np.ndarray,
        render: Render,
        stacks: Stacks | None = None,
        start: int = 0,
        places: Sequence[SamplePlace] = (),
    ) -> Columns:
        """From step number `start` on."""
        samples = self.chain.run(samples, keys, render, stacks, start, places)
        usual = self.usual_fields
        if not usual or (isinstance(samples.fields, dict) and samples.fields.keys() == usual):
            return samples
        rows = samples.rows()
        lacking = {
            n: Failure(DataError(f"it lacks {arguments.listed(sorted(usual - row.keys()))}"))
            for n, row in enumerate(rows)
            if isinstance(row, dict) and row.keys() < usual
        }
        if not lacking:
            return samples
        return Columns.of_rows([lacking.get(n, row) for n, row in enumerate(rows)])

    def attributes(self, step: StepRows) -> Attributes:
        at = step.at(0)
        return Attributes(
            indices=step.indices.copy() if self.order.has_indices else None,
            valid=step.valid.copy(),
            first=step.first(),
            global_size=step.global_sizes[0],
            epoch=at.epoch,
            step=at.step,
            seed=key("batch", self.order.seed, *at) >> 32,
        )

    def with_meta(self, samples: Columns, rows: StepRows) -> Columns:
        """Add the attributes that are delivered as fields too, with a value for each row."""
        if not self.meta:
            return samples
        steps = [
            (count, dict(self.attributes(rows.cut(number, number + 1))))
            for number, count in enumerate(rows.counts)
        ]
        columns = {
            name: np.concatenate([np.full(count, own[name]) for count, own in steps])
            for name in self.meta
        }
        if not isinstance(samples.fields, PerSample):
            return Columns(_with_fields(samples.fields, columns), len(samples))
        return Columns.of_rows(
            [
                _with_fields(sample, {name: column[row] for name, column in columns.items()})
                for row, sample in enumerate(samples.rows())
            ]
        )

    def collate(self, samples: Columns, step: StepRows, pool: BufferPool, phase: Phase) -> Columns:
        is_seeded = self.collation.runs_user_code and phase != "piece"
        try:
            with self.collation.generators.borrowed() if is_seeded else contextlib.nullcontext():
                if is_seeded:
                    own = key("collate", self.order.seed, *step.at(0), step.positions[0])
                    seed_globals(own)
                    self.collation.generators.seed(own)
                return self.collation(samples, pool, phase)
        except Mismatch as error:
            if self.collation.function:  # It may have called a collator on anything.
                raise
            sample = self.order.data.error(int(step.indices[error.item]), Failure(error))
            where = f" ({sample.file})" if sample.file else ""
            raise ArgumentError(
                f"Cannot make a batch: sample {sample.index}{where} {error.problem}"
            ) from None


def _with_fields_of(examples: list[Row], fields: dict[str, Tree]) -> dict[str, Tree]:
    """Adds to a schema the fields that only other rows have, such as those of another source."""
    example = typical(examples)
    if not isinstance(example, dict):
        return fields
    return fields | {name: schema.infer(example[name]) for name in example if name not in fields}


def _with_fields(sample: Tree, fields: dict[str, Tree]) -> Tree:
    return {**sample, **fields} if isinstance(sample, dict) else (*sample, *fields.values())
