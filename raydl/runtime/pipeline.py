"""A pipeline holds everything that decides what a step's batch contains. Readers get a copy."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from raydl.batch import Attributes
from raydl.batching import filler_labels
from raydl.batching.collation import Collation, Phase
from raydl.batching.micro_batches import MicroBatches, spans
from raydl.batching.mismatch import Mismatch
from raydl.core import arguments, returned, schema, sound_marks, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, Jagged, PerSample, Row
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.schema import Schema
from raydl.core.tree import Path, Sample, Tree
from raydl.core.user_code import seed_globals
from raydl.core.variety import Variety
from raydl.data.base import typical
from raydl.errors import ArgumentError, DataError
from raydl.imaging.lazy_image import Render
from raydl.imaging.stacks import Stacks
from raydl.order.base import Order
from raydl.order.step_rows import StepRows
from raydl.runtime import sample_rates
from raydl.runtime.delivery import attributes_of
from raydl.runtime.micro_batching import MicroBatching, rows_in
from raydl.runtime.widening import transformed_examples
from raydl.storage.pickling import MapsByPath
from raydl.transforms.internal import checking, files
from raydl.transforms.internal.chain import Chain
from raydl.transforms.internal.context import SamplePlace
from raydl.transforms.internal.lazy_fields import (
    lazy_clips,
    lazy_fields,
    require_one_draw_for_frames,
)
from raydl.transforms.resize_to_bucket import as_mixed_buckets


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return None


@dataclass
class Pipeline(MapsByPath):
    """A loader's order, transforms and collation."""

    order: Order
    chain: Chain
    collation: Collation
    meta: tuple[str, ...]  # The batch's attributes that are delivered as fields too.
    max_error_rate: float | None  # None if a bad sample is an error.
    usual_fields: frozenset[str] = frozenset()  # A transformed sample with fewer is a bad one.
    lazy_fields: frozenset[str] = frozenset()  # The source may leave their files unread.
    working_folder: str | None = field(default_factory=_working_folder)  # For users' own paths.
    micro_batching: MicroBatching | None = None  # Only in a copy that `for_shard` has made.

    @cached_property
    def gpu_obstacle(self) -> str | None:
        """Why GPU readers would not help, or `None` if JPEGs could be decoded and kept there."""
        if not self.chain.decodes:
            return "no step decodes images"
        decoded = self.chain.decoded_for_good()
        if not decoded or not all(map(self.collation.only_stacks, decoded)):
            return "a step or a collator needs the pixels on the CPU"
        if not self.chain.decodes_jpegs(self.order.data.example()):
            return "the first sample has no JPEG that a GPU could decode"
        return None

    @property
    def has_clips(self) -> bool:
        """Whether it seeks in videos for each sample, which the cache can spare it."""
        traits = self.order.data.traits
        return self.chain.decodes_videos or bool(traits.video_fields and not traits.is_sequential)

    @cached_property
    def wide_dtypes(self) -> Mapping[str, np.dtype]:
        """The dtypes of the fields that travel narrower, since no reader looks at their values."""
        if self.chain.transforms or self.collation.is_chosen or self.micro_batching:
            return {}
        return self.order.data.wide_dtypes

    def for_shard(self, micro_batching: MicroBatching | None) -> "Pipeline":
        """Returns a pipeline with the same parts, which collates one shard's micro-batches."""
        return replace(self, micro_batching=micro_batching) if micro_batching else self

    def user_objects(self) -> list[object]:
        """Returns the user's datasets and functions, those of the source first."""
        return [
            *self.order.data.user_objects(),
            *self.chain.user_objects,
            *self.collation.user_objects,
        ]

    def check(self) -> None:
        """Refuses steps that do not fit the source's samples, and notes what readers must know."""
        data = self.order.data
        traits = data.traits
        collation = self.collation
        if traits.conflict and not self.chain.transforms:
            raise DataError(traits.conflict)

        if self.meta and collation.into_one_row:
            raise ArgumentError("meta cannot add fields to a batch that is flattened into one row.")

        sample_rates.learn_in_streams(data)
        changes_samples = bool(self.chain.transforms or self.meta)
        collation.untyped_values = traits.untyped_values
        collation.missing_is_null = traits.missing_is_null
        collation.listed_fields = traits.listed_fields
        if collation.function is not None and not changes_samples:
            collation.as_returned = traits.can_be_as_returned
        has_steps = changes_samples or collation.collators
        if not (has_steps or traits.fields_may_differ or traits.varied_rows):
            return  # Finding the schema may mean reading a sample.

        stored_fields = data.schema()
        fields = None
        if stored_fields is not None:
            example = cache(data.example)
            fields = checking.check(self.chain, stored_fields, example)
            self.lazy_fields = lazy_fields(self.chain, stored_fields, example)
        self.lazy_fields |= lazy_clips(self.chain, traits.clip_fields)
        if stored_fields is not None:
            as_arrays = [name for name in traits.video_fields if name not in self.lazy_fields]
            require_one_draw_for_frames(self.chain, as_arrays, stored_fields)
        sample_rates.learn(self.chain, data, self.lazy_fields)

        examples = []
        if traits.untyped_values and not collation.takes_whole_samples:
            examples = transformed_examples(data, stored_fields, self.chain)
            collation.variety = Variety.of(examples)
        if fields is not None:
            self._check_transformed(fields, examples)

    def _check_transformed(self, fields: Schema, examples: list[Row]) -> None:
        if not isinstance(fields, dict):
            self.collation.check(fields)
            return
        traits = self.order.data.traits
        if not self.collation.takes_whole_samples:
            if traits.missing_is_null:
                fields = _with_fields_of(examples, fields)
                self.collation.surveyed_fields = [*fields, *self.meta]
            elif traits.fields_may_differ:
                self.usual_fields = frozenset(fields)
        self.collation.check(fields)
        for name in self.meta:
            if name in fields:
                raise ArgumentError(f"meta would overwrite the samples' own field {name!r}.")

    def has_work_on(self, samples: Columns) -> bool:
        """Returns whether `transform` may change these samples."""
        if not len(samples):
            return False
        if self.chain.transforms or self.usual_fields:
            return True
        return files.hold_files(self._unwrapped(samples))

    def transform(
        self,
        samples: Columns,
        keys: np.ndarray,
        render: Render,
        stacks: Stacks | None = None,
        start: int = 0,
        places: Sequence[SamplePlace] = (),
    ) -> Columns:
        """Runs the steps from number `start` on, and reads the files that none has decoded."""
        results = self.chain.run(samples, keys, render, stacks, start, places)
        results = self._with_files_read(results)
        if results.failures():
            results = Columns.of_rows(files.naming_files(samples.rows(), results.rows()))
        return self._with_incomplete_rows_failed(results)

    def _unwrapped(self, samples: Columns) -> Columns:
        """Returns what the dataset has returned, where that travels in a wrapper."""
        if not self.collation.as_returned:
            return samples
        values = [
            row if isinstance(row, Failure) else returned.value_of(row) for row in samples.rows()
        ]
        return Columns(PerSample(values), len(values))

    def _with_files_read(self, samples: Columns) -> Columns:
        values = self._unwrapped(samples)
        if not files.hold_files(values):
            return samples
        rows = files.read(values.rows())
        if self.collation.as_returned:
            rows = [row if isinstance(row, Failure) else returned.as_sample(row) for row in rows]
        return Columns.of_rows(rows)

    def _with_incomplete_rows_failed(self, samples: Columns) -> Columns:
        usual = self.usual_fields
        if not usual:
            return samples
        if isinstance(samples.fields, dict) and samples.fields.keys() == usual:
            return samples
        rows = samples.rows()
        failures = {}
        for number, row in enumerate(rows):
            if isinstance(row, dict) and row.keys() < usual:
                lacking = arguments.listed(sorted(usual - row.keys()))
                failures[number] = Failure(DataError(f"it lacks {lacking}"))
        if not failures:
            return samples
        return Columns.of_rows([failures.get(number, row) for number, row in enumerate(rows)])

    def attributes(self, step: StepRows) -> Attributes:
        """Returns those of one step's batch."""
        return attributes_of(step, self.order.seed, self.order.has_indices)

    def widened(self, columns: Columns, pool: BufferPool) -> Columns:
        """Gives the fields that have travelled narrow their real dtypes."""
        wide = {
            name: pool.copy(columns.fields[name], dtype) for name, dtype in self.wide_dtypes.items()
        }
        return Columns(columns.fields | wide, len(columns)) if wide else columns

    def with_meta(self, samples: Columns, rows: StepRows) -> Columns:
        """Adds the attributes that are delivered as fields too, with a value for each row."""
        if not self.meta or self.micro_batching:  # A micro-batch gets its own once it is cut.
            return samples
        steps = [self.attributes(rows.cut(number, number + 1)) for number in range(len(rows.steps))]
        return _with_attributes(samples, self.meta, steps)

    def is_finished(self, joined: Columns) -> bool:
        """Returns whether the joined pieces of a step need no more collating."""
        return self.micro_batching is None and self.collation.is_finished(joined)

    def collate(self, samples: Columns, step: StepRows, pool: BufferPool, phase: Phase) -> Columns:
        samples = sound_marks.without_rates(samples)
        if self.micro_batching and phase != "piece":
            count = self.micro_batching.count(step)
            return self._collate_micro_batches(samples, step, count, pool, phase)
        batch = self._collate(samples, step, pool, phase)
        if filler_labels.are_packed(batch):
            return filler_labels.without_labels_of_fillers(batch, step.valid)
        return batch

    def _collate_micro_batches(
        self, samples: Columns, step: StepRows, count: int, pool: BufferPool, phase: Phase
    ) -> Columns:
        fields = []
        for span in spans(len(samples), count):
            rows = rows_in(span, step)
            own = samples[span.rows]
            if span.is_filler:  # The caller may change the batch that it repeats.
                own = _with_copied_arrays(own)
            if self.meta:
                attributes = self.attributes(rows)
                attributes["ends_step"] = span.ends_step
                own = _with_attributes(own, self.meta, [attributes])
            batch = self._collate(own, rows, pool, phase)
            fields.append(filler_labels.without_labels_of_fillers(batch, rows.valid).fields)
        return Columns(MicroBatches(tuple(fields)), len(samples))

    def _collate(self, samples: Columns, step: StepRows, pool: BufferPool, phase: Phase) -> Columns:
        try:
            if not self.collation.runs_user_code or phase == "piece":
                return self.collation(samples, pool, phase, step.valid)
            with self._seeded_for(step):
                return self.collation(samples, pool, phase, step.valid)
        except Mismatch as error:
            if self.collation.function:  # It may have called a collator on anything.
                raise
            sample = self.order.data.error(int(step.indices[error.item]), Failure(error))
            where = f" ({sample.file})" if sample.file else ""
            problem = error.problem
            if self.chain.has_buckets:
                problem = as_mixed_buckets(problem)
            raise ArgumentError(
                f"Cannot make a batch: sample {sample.index}{where} {problem}"
            ) from None

    @contextlib.contextmanager
    def _seeded_for(self, step: StepRows) -> Iterator[None]:
        generators = self.collation.generators
        with generators.borrowed():
            seed = key("collate", self.order.seed, *step.at(0), step.positions[0])
            seed_globals(seed)
            generators.seed(seed)
            yield


def _with_fields_of(examples: list[Row], fields: dict[str, Tree]) -> dict[str, Tree]:
    """Adds to a schema the fields that only other rows have, such as those of another source."""
    example = typical(examples)
    if not isinstance(example, dict):
        return fields
    return fields | {name: schema.infer(example[name]) for name in example if name not in fields}


def _with_copied_arrays(samples: Columns) -> Columns:
    def copied(_: Path, leaf: Tree) -> Tree:
        if isinstance(leaf, PerSample):
            return PerSample([tree.map_leaves(row, copied) for row in leaf.values])
        if isinstance(leaf, Jagged):
            return Jagged(leaf.values.copy(), leaf.offsets)
        return leaf.copy() if type(leaf) in (np.ndarray, sound_marks.MarkedArray) else leaf

    return Columns(tree.map_leaves(samples.fields, copied), len(samples))


def _with_attributes(samples: Columns, names: Sequence[str], steps: list[Attributes]) -> Columns:
    """Adds a field for each named attribute, given the attributes of the samples' steps."""
    columns = {}
    for name in names:
        by_step = [np.full(len(step["valid"]), dict(step)[name]) for step in steps]
        columns[name] = np.concatenate(by_step)
    if not isinstance(samples.fields, PerSample):
        return Columns(_with_fields(samples.fields, columns), len(samples))

    extended = []
    for row, sample in enumerate(samples.fields.values):
        values = {name: column[row] for name, column in columns.items()}
        extended.append(_with_fields(sample, values))
    return Columns.of_rows(extended)


def _with_fields(sample: Sample, fields: dict[str, Tree]) -> Sample:
    if isinstance(sample, dict):
        return {**sample, **fields}
    return (*sample, *fields.values())
