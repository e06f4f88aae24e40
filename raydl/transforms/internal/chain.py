"""A chain runs a loader's transforms over many samples, on whole columns for as long as it can."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from raydl.core import tree
from raydl.core.columns import Column, Columns, PerSample, Row
from raydl.core.failure import SAMPLE_ERRORS, Failure
from raydl.core.tree import Fields, Sample
from raydl.errors import StorageError
from raydl.imaging.backends.base import Job
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.lazy_image import LazyImage, Pixels, Render
from raydl.imaging.materializing import materialize, materialize_columns
from raydl.imaging.renderer import cpu_backend
from raydl.imaging.stacks import Stacks
from raydl.storage import handles
from raydl.transforms.base import step_of
from raydl.transforms.dali import Dali
from raydl.transforms.decode import Decode
from raydl.transforms.decode_audio import keeps_a_rate
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.internal.context import SamplePlace, TransformContext
from raydl.transforms.internal.steps import Steps
from raydl.transforms.map import Map
from raydl.transforms.process_images import ProcessImages
from raydl.transforms.rename import Rename
from raydl.transforms.resize_to_bucket import ResizeToBucket
from raydl.transforms.select import Select

_SAME_IN_EVERY_EPOCH = (Decode, Rename, Select)


class Chain(Steps):
    """The outermost list of transforms: that of a loader, or of a stream's stage."""

    def __init__(self, transform: object, label: str = "transform") -> None:
        super().__init__(transform, label)
        # By step and field, the rate that sounds must have where `DecodeAudio` was given none.
        self.sample_rates: dict[tuple[str, str], int] = {}

    @property
    def user_objects(self) -> list[object]:
        return [step.fn for step in self.everything if isinstance(step, Map)]

    @property
    def lacks_sample_rates(self) -> bool:
        return not self.sample_rates and any(map(keeps_a_rate, self.transforms))

    @property
    def decodes(self) -> bool:
        return any(isinstance(step, Decode) for step in self.everything)

    @property
    def decodes_videos(self) -> bool:
        return any(isinstance(step, DecodeVideo) for step in self.everything)

    @property
    def shrinks(self) -> bool:
        return any(isinstance(step, Decode) and step.max_side for step in self.everything)

    @property
    def makes_model_inputs(self) -> bool:
        return any(isinstance(step, ProcessImages) for step in self.everything)

    @property
    def has_buckets(self) -> bool:
        return any(isinstance(step, ResizeToBucket) for step in self.everything)

    @property
    def needs_dali(self) -> bool:
        return any(isinstance(step, Dali) for step in self.everything)

    @property
    def needs_places(self) -> bool:
        return any(step_of(each).needs_places for each in self.everything)

    def decoded_for_good(self) -> list[Fields]:
        """Returns the decoded fields, or nothing if a step may take their pixels to the CPU."""
        decoded: list[Fields] = []
        for step in self.everything:
            if step_of(step).needs_the_cpu:
                return []
            if isinstance(step, Decode):
                decoded.append(step.field)
            elif isinstance(step, Map) and any(map(step._may_touch, decoded)):  # noqa: SLF001
                return []
        return decoded

    def decodes_jpegs(self, sample: Sample | None) -> bool:
        """Returns whether the steps open a file of the sample that DALI can decode."""
        jobs: list[Job] = []

        def note_and_render(images: list[LazyImage]) -> list[Pixels | Failure]:
            jobs.extend(map(Job.of, images))
            return render_on_the_cpu(images)

        self.trial(sample, note_and_render)
        return any(job.jpeg is not None for job in jobs)

    def head(self, count: int) -> Chain:
        """Returns a chain of the first `count` steps."""
        return Chain(self.transforms[:count], self._label)

    def decoding(self) -> Chain:
        """Returns the first steps, up to a `Decode`, as far as they do the same in every epoch."""
        count = 0
        for place, transform in enumerate(self.transforms):
            if not isinstance(transform, _SAME_IN_EVERY_EPOCH):
                break
            if isinstance(transform, Decode):
                count = place + 1
        return self.head(count)

    def run(
        self,
        samples: Columns,
        keys: np.ndarray,
        render: Render,
        stacks: Stacks | None = None,
        start: int = 0,
        places: Sequence[SamplePlace] = (),
        is_trial: bool = False,
    ) -> Columns:
        """Runs the steps from number `start` on. Images come out as `Pixels`.

        Rows are made only for the steps that need them, or to find a bad sample.
        """
        has_lazy_images = start > 0
        samples, start = self._run_on_columns(samples, keys, start)
        if start == len(self.steps) and not has_lazy_images:
            return samples

        context = TransformContext(
            keys.tolist(), 0, "", render, places, self.sample_rates, is_trial
        )
        if not any(step.makes_images for step in self.steps):
            return Columns.of_rows(self.apply(samples.rows(), context, start))
        recorded = self._record_on_columns(samples, context, start)
        if recorded is not None:
            return materialize_columns(recorded, render, stacks)
        rows = self.apply(samples.rows(), context, start)
        return Columns.of_rows(materialize(rows, render, stacks=stacks))

    def run_to_values(self, samples: Columns, keys: np.ndarray) -> Columns:
        """Runs all steps, given a uint64 key for each row, and gives plain values.

        Images come out as CHW arrays. A bad sample's row becomes a `Failure`.
        """
        if not len(samples):
            return samples
        samples = self.run(samples, keys, render_on_the_cpu)
        return Columns(tree.map_leaves(samples.fields, _with_arrays_for_pixels), len(samples))

    def record(self, rows: list[Row], keys: list[int], render: Render) -> list[Row]:
        """Runs the steps, but leaves the last images unrendered."""
        return self.apply(rows, TransformContext(keys, 0, "", render))

    def _run_on_columns(
        self, samples: Columns, keys: np.ndarray, start: int
    ) -> tuple[Columns, int]:
        """Runs the leading steps that take columns. Also returns the first step that is left."""
        for place in range(start, len(self.steps)):
            step = self.steps[place]
            if not step.takes_columns(samples):
                return samples, place
            try:
                samples = step.run_on_columns(samples, keys, self.number_of(place))
            except SAMPLE_ERRORS:  # Going row by row finds the bad sample.
                return samples, place
        return samples, len(self.steps)

    def _record_on_columns(
        self, samples: Columns, outer: TransformContext, start: int
    ) -> Columns | None:
        """Records all steps that are left. Returns `None` if they must go row by row."""
        if not all(step.record_on_columns for step in self.steps[start:]):
            return None
        columns = _one_value_a_field(samples)
        if not columns:
            return None
        for step, context in self.contexts(outer, start):
            assert step.record_on_columns
            try:
                columns = step.record_on_columns(columns, context)
            except SAMPLE_ERRORS:  # Going row by row finds the bad sample.
                return None
        return columns

    def trial(self, sample: Sample | None, render: Render | None = None) -> Sample | None:
        """Runs the steps on one sample. Returns `None` if they cannot run in this process."""
        if sample is None or self.needs_dali:
            return None  # DALI is not loaded for a trial.
        samples = Columns.of_rows([sample])
        keys = np.zeros(1, np.uint64)
        try:
            with handles.left_unopened(self.user_objects):
                (result,) = self.run(
                    samples, keys, render or render_on_the_cpu, is_trial=True
                ).rows()
        except StorageError:  # Only the readers may be able to reach a `File`.
            return None
        if not isinstance(result, Failure):
            return result
        if isinstance(result.error, LostBinding):
            raise result.error
        return None  # It may need something that only the readers have.


def render_on_the_cpu(images: list[LazyImage]) -> list[Pixels | Failure]:
    """Renders without DALI and without a cache, as any process can."""
    return cpu_backend(use_dali=False).render(images)


def _with_arrays_for_pixels(_: tree.Path, column: Column) -> Column:
    def finished(_: tree.Path, leaf: object) -> object:
        return leaf.chw() if isinstance(leaf, Pixels) else leaf

    if not isinstance(column, PerSample):
        return column
    return PerSample([tree.map_leaves(value, finished) for value in column.values])


def _one_value_a_field(samples: Columns) -> Columns | None:
    """Returns the samples with a column for each field, unless a field is nested or is a label."""
    fields = samples.fields
    if isinstance(fields, PerSample):
        rows = fields.values
        if set(map(type, rows)) != {dict}:
            return None
        key_orders = set(map(tuple, rows))
        if len(key_orders) > 1:
            return None
        fields = {name: PerSample([row[name] for row in rows]) for name in rows[0]}

    lists = [leaf.values for _, leaf in tree.leaves(fields) if isinstance(leaf, PerSample)]
    types = set(map(type, itertools.chain.from_iterable(lists)))
    is_nested = any(issubclass(each, dict | tuple | list | BoundField) for each in types)
    if is_nested or any(map(unbound.may_hold_labels, lists)):
        return None
    return Columns(fields, len(samples))
