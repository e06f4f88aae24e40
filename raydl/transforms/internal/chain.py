"""A loader's transforms, checked against the schema and run over the samples of a batch."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Column, Columns, PerSample, Row
from raydl.core.failure import SAMPLE_ERRORS, Failure
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import StorageError
from raydl.imaging.backends.base import Job
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.lazy_image import LazyImage, Pixels, Render, is_no_images
from raydl.imaging.materializing import materialize, materialize_columns
from raydl.imaging.renderer import cpu_backend
from raydl.imaging.stacks import Stacks
from raydl.storage import handles
from raydl.transforms.base import Step, step_of
from raydl.transforms.dali import Dali
from raydl.transforms.decode import Decode
from raydl.transforms.decode_audio import require_clips_before_their_sounds
from raydl.transforms.internal.context import SamplePlace, TransformContext
from raydl.transforms.internal.equal_copies import refuse_equal_copies
from raydl.transforms.internal.left_behind import refuse_untouched, twins_in
from raydl.transforms.internal.steps import Steps
from raydl.transforms.map import Map
from raydl.transforms.rename import Rename
from raydl.transforms.select import Select

_FIXED = (Decode, Rename, Select)


class Chain(Steps):
    @cached_property
    def sample_rates(self) -> dict[tuple[str, str], int]:
        """The rate that each field's sounds must have, where `DecodeAudio` was given none."""
        return {}

    @property
    def decodes(self) -> bool:
        return any(isinstance(step, Decode) for step in self.everything)

    @property
    def user_objects(self) -> list[object]:
        return [step.fn for step in self.everything if isinstance(step, Map)]

    @property
    def shrinks(self) -> bool:
        return any(isinstance(step, Decode) and step.max_side for step in self.everything)

    @property
    def needs_places(self) -> bool:
        return any(step_of(each).needs_places for each in self.everything)

    def decoded_for_good(self) -> list[Fields]:
        """The fields that are decoded; none if a step may then take their pixels to the CPU."""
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
        """Whether the steps open a file of the sample that DALI can decode."""
        jobs: list[Job] = []

        def note(images: list[LazyImage]) -> list[Pixels | Failure]:
            jobs.extend(map(Job.of, images))
            return cpu_backend(use_dali=False).render(images)

        self.trial(sample, note)
        return any(job.jpeg is not None for job in jobs)

    def check(self, fields: Schema, example: Callable[[], Sample | None]) -> Schema | None:
        """The schema of the transformed samples, or `None` if it cannot be told."""
        refuse_equal_copies(self.everything)
        require_clips_before_their_sounds(self.everything)
        example = cache(example)
        steps = list(map(step_of, self.everything))
        has_loose_labels = False
        if _may_have_loose_labels(fields, steps) and (sample := example()):
            has_loose_labels = unbound.may_hold_labels([sample])
            fields = unbound.schema_of(sample, fields)
            if (twins := twins_in(sample, steps)) and (result := self.trial(sample)):
                refuse_untouched(twins, result)
        for place in range(len(self.steps)):
            after = self.check_step(place, fields)
            if after is None:
                if (tried := self._try_out(place + 1, example)) is None:
                    return None
                after = _with_lists_of_images(tried, fields)
            fields = after
        if any(step.binds or (step.moves and has_loose_labels) for step in steps):
            self._try_out(len(self.steps), example)
        return fields

    def decoding(self) -> "Chain":
        """The first steps, up to a `Decode`, as far as they do the same in every epoch."""
        fixed = list(itertools.takewhile(lambda each: isinstance(each, _FIXED), self.transforms))
        count = max((n + 1 for n, each in enumerate(fixed) if isinstance(each, Decode)), default=0)
        return Chain(fixed[:count])

    def run(
        self,
        samples: Columns,
        keys: np.ndarray,
        render: Render,
        stacks: Stacks | None = None,
        start: int = 0,
        places: Sequence[SamplePlace] = (),
    ) -> Columns:
        """Runs the steps from number `start` on. Images come out as `Pixels`.

        Rows are made only for the steps that need them, or to find a bad sample.
        """
        has_lazy_images = start > 0
        samples, start = self._run_on_columns(samples, keys, start)
        if start == len(self.steps) and not has_lazy_images:
            return samples

        context = TransformContext(keys.tolist(), 0, "", render, places, self.sample_rates)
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
        samples = self.run(samples, keys, _render_on_the_cpu)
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

    def _try_out(self, count: int, example: Callable[[], Sample | None]) -> Schema | None:
        """The schema of what the first steps make of one sample."""
        result = Chain(self.transforms[:count]).trial(example())
        if result is None:
            return None
        return unbound.schema_of(result, tree.map_leaves(result, _kind_of))

    def trial(self, sample: Sample | None, render: Render | None = None) -> Sample | None:
        """Runs the steps on one sample. Returns `None` if they cannot run in this process."""
        if sample is None or any(isinstance(each, Dali) for each in self.everything):
            return None  # DALI is not loaded for a trial.
        samples = Columns.of_rows([sample])
        keys = np.zeros(1, np.uint64)
        try:
            with handles.left_unopened(self.user_objects):
                (result,) = self.run(samples, keys, render or _render_on_the_cpu).rows()
        except StorageError:  # Only the readers may be able to reach a `File`.
            return None
        if not isinstance(result, Failure):
            return result
        if isinstance(result.error, LostBinding):
            raise result.error
        return None  # It may need something that only the readers have.


def _render_on_the_cpu(images: list[LazyImage]) -> list[Pixels | Failure]:
    return cpu_backend(use_dali=False).render(images)


def _with_arrays_for_pixels(_: tree.Path, column: Column) -> Column:
    def finished(_: tree.Path, leaf: object) -> object:
        return leaf.chw() if isinstance(leaf, Pixels) else leaf

    if not isinstance(column, PerSample):
        return column
    return PerSample([tree.map_leaves(value, finished) for value in column.values])


def _kind_of(_: tree.Path, leaf: object) -> schema.Leaf:
    return leaf.kind if isinstance(leaf, Pixels) else schema.kind_of(leaf)


def _with_lists_of_images(tried: Schema, before: Schema) -> Schema:
    """A trial on a sample without images cannot tell that a field is still a list of those."""

    def known(path: tree.Path, leaf: schema.Leaf) -> tree.Tree:
        was_a_list = is_no_images(leaf) and tree.has(before, (*path, 0))
        if was_a_list and isinstance(tree.get(before, (*path, 0)), schema.Image):
            return tree.get(before, path)
        return leaf

    return tree.map_leaves(tried, known)


def _may_have_loose_labels(fields: Schema, steps: list[Step]) -> bool:
    """Reading a sample takes time, and most schemas show that there is nothing to look for."""
    kinds = [leaf for _, leaf in tree.leaves(fields)]
    if steps and any(isinstance(kind, schema.Image) for kind in kinds):
        return True
    has_tensors = any(isinstance(kind, schema.Array) and len(kind.shape) > 1 for kind in kinds)
    return has_tensors and any(step.moves for step in steps)


def _one_value_a_field(samples: Columns) -> Columns | None:
    """As columns, unless some field of a sample holds more fields, or is bound to an image."""
    fields = samples.fields
    if isinstance(fields, PerSample):
        rows = fields.values
        if set(map(type, rows)) != {dict} or len(set(map(tuple, rows))) > 1:
            return None
        fields = {name: PerSample([row[name] for row in rows]) for name in rows[0]}
    lists = [leaf.values for _, leaf in tree.leaves(fields) if isinstance(leaf, PerSample)]
    kinds = {kind for values in lists for kind in map(type, values)}
    is_nested = any(issubclass(kind, dict | tuple | list | BoundField) for kind in kinds)
    if is_nested or any(map(unbound.may_hold_labels, lists)):
        return None
    return Columns(fields, len(samples))
