"""The transform protocol. A built-in one changes the schema as it changes each sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydl.core import arguments, schema, sound_marks, tree
from raydl.core.columns import Columns, PerSample, Row, rows_of
from raydl.core.failure import Failure
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind
from raydl.imaging.labels.bound_field import BoundField, is_label, named_as_an_image, prefixed
from raydl.imaging.labels.moving import Moves, as_lazy_image, move_labels, unstacked_image
from raydl.imaging.lazy_image import LazyImage, for_user, image_kind, is_no_images
from raydl.imaging.materializing import materialize
from raydl.imaging.renderer import cpu_backend
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.sharing import Shared, Sharing

FieldNames = str | int | list[str | int] | list[str]  # What a `field=` argument takes.


class Step(NamedTuple):
    """Describes a transform to the engine, so that its hooks can stay private."""

    name: str
    random: str | None
    makes_images: bool
    check: Callable[[Schema], Schema | None]
    run: Callable[[list[Row], TransformContext], list[Row]]
    takes_columns: Callable[[Columns], bool]
    run_on_columns: Callable[[Columns, np.ndarray, int], Columns]
    record_on_columns: Callable[[Columns, TransformContext], Columns] | None
    needs_the_cpu: bool  # Whether a GPU reader would have to copy the pixels to the host for it.
    view_of: Callable[[Path], str]  # Images get the same draws if it gives them the same name.
    fields: Fields | None = None  # The images that it works on.
    is_shared: bool = True  # Whether those all get the same draws.
    inner: tuple["BuiltInTransform", ...] = ()  # Those that it holds, at any depth.
    stands_for: tuple["BuiltInTransform", ...] = ()  # If it is only a list of others.
    binds: bool = False  # Whether it binds labels to images.
    needs_places: bool = False
    group: int = 1  # The neighbours in the global batch that it mixes.
    # What it must do even to the samples that chance spares, so that all have one form.
    pass_over: Callable[[Sample], Sample] | None = None
    moves: Fields | None = None  # The images whose labels must be bound before it runs.

    def apply(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self.moves and unbound.may_hold_labels(samples):
            samples = [context.attempt(auto_bind, sample, self.moves) for sample in samples]
        return self.run(samples, context)


class Transform(ABC):
    """Changes one sample. Subclass it with `__call__(sample, rng)`, and return the new sample.

    Images arrive as CHW tensors. `rng` is a NumPy `Generator` that is keyed to the sample's place
    in the run, so its draws are the same on any number of workers, and after a resume.

    Example:
        class Noise(T.Transform):
            def __call__(self, sample, rng):
                return {**sample, "features": sample["features"] + rng.normal(scale=0.1)}

        raydl.Loader(clicks, global_batch_size=64, transform=[Noise()])
    """

    @abstractmethod
    def __call__(self, sample: Any, rng: np.random.Generator) -> Any: ...

    def __repr__(self) -> str:
        return arguments.as_call(self)


class BuiltInTransform(Transform):
    """The base of raydl's own transforms, which only record image operations so that they fuse."""

    _random: ClassVar[str | None] = None  # Steps that are random in one way are numbered together.
    _makes_images: ClassVar[bool] = True  # Without any such step, there is nothing to render.
    _needs_the_cpu: ClassVar[bool] = False
    # As `_run_on_columns`, where columns may hold images but nothing that is bound to them.
    _record_on_columns: Any = None
    _sharing = Sharing(True)

    def __call__(self, sample: Any, rng: np.random.Generator) -> Any:
        render = cpu_backend(use_dali=False).render
        context = TransformContext([int(rng.integers(1 << 63))], 0, type(self).__name__, render)
        (result,) = materialize(self._step().apply([tree.as_sample(sample)], context), render)
        if isinstance(result, Failure):
            raise result.error
        # The caller may pass a sound on to another step, or to a collator.
        return sound_marks.carried_over(result, for_user(result))

    def _step(self) -> Step:
        return Step(
            name=type(self).__name__,
            random=self._random,
            makes_images=self._makes_images,
            check=self._check,
            run=self._run,
            takes_columns=self._takes_columns,
            run_on_columns=self._run_on_columns,
            record_on_columns=self._record_on_columns,
            needs_the_cpu=self._needs_the_cpu,
            view_of=self._sharing.view,
        )

    @abstractmethod
    def _check(self, fields: Schema) -> Schema | None:
        """Returns the schema after this step, or `None` if only running it can tell.

        Raises `ArgumentError` if the step does not fit.
        """

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        """Transforms one sample, unless `_run` is overridden."""
        raise NotImplementedError

    def _takes_columns(self, columns: Columns) -> bool:
        """Returns whether `_run_on_columns` can work on these columns."""
        return False

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        """Transforms all rows at once. For a bad sample, it raises one of `SAMPLE_ERRORS`."""
        raise NotImplementedError

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        pairs = zip(samples, context.keys, strict=True)
        return [context.attempt(self._apply, sample, key, context.number) for sample, key in pairs]


class ImageTransform(BuiltInTransform):
    """Records operations on every image that `field` names, and moves what is bound to it."""

    _is_geometric: ClassVar[bool] = False

    def __init__(self, field: FieldNames, shared: Shared = True) -> None:
        self._fields = Fields(field)
        self._sharing = Sharing(shared)

    @abstractmethod
    def _ops(self, image: LazyImage, draws: Draws) -> Iterable[ops.Op]: ...

    def _step(self) -> Step:
        moves = self._fields if self._is_geometric else None
        step = super()._step()._replace(fields=self._fields, moves=moves)
        return step._replace(is_shared=self._sharing.is_total)

    def _kind(self, before: schema.Image) -> schema.Image:
        """Returns the image's kind after this step. Raises `ArgumentError` if it does not fit."""
        return before

    def _check(self, fields: Schema) -> Schema:
        self._sharing.check([self._fields], fields)
        return as_images(self._fields, fields, self._kind)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        moves: Moves = {}
        labels: dict[Path, BoundField] = {}

        def record(path: Path, value: Tree) -> Tree:
            if self._is_geometric and is_label(value):
                labels[path] = value  # Naming it beside its image does no harm.
                return value
            before = as_lazy_image(value)
            after = self._record(before, Draws(key, number, self._sharing.view(path)))
            if before.image_id:
                added = after.recorded[len(before.recorded) :]
                own = moves.setdefault(before.image_id, [])
                own += [op for op in added if isinstance(op, ops.Geometric)]
            return after

        sample = for_each_image(self._fields, sample, record)
        for path, label in labels.items():
            if label.image_id not in moves:
                raise prefixed(f"field {tree.dotted(path)!r}", named_as_an_image())
        return move_labels(sample, moves) if any(moves.values()) else sample

    def _record_on_columns(self, columns: Columns, context: TransformContext) -> Columns:
        def record(path: Path, column: Tree) -> PerSample:
            view = self._sharing.view(path)
            values = rows_of(column, len(columns))
            draws = [Draws(key, context.number, view) for key in context.keys]
            return PerSample(list(map(self._record, map(LazyImage.of, values), draws)))

        return Columns(for_each_leaf(self._fields, columns.fields, record), len(columns))

    def _record(self, image: LazyImage, draws: Draws) -> LazyImage:
        kind = self._kind(image.kind)
        for op in self._ops(image, draws):
            image = image.then(op, kind)
        return image


class GeometricTransform(ImageTransform):
    """An image transform that may move pixels."""

    _is_geometric = True


def step_of(transform: BuiltInTransform) -> Step:
    return transform._step()  # noqa: SLF001


def as_images(
    named: Fields, fields: Schema, then: Callable[[schema.Image], schema.Image] = lambda kind: kind
) -> Schema:
    """Returns the schema with `then` applied to each named image. Refuses any other value."""
    return for_each_image(named, fields, lambda _, leaf: image_schema(leaf, then))


def image_schema(leaf: Leaf, then: Callable[[schema.Image], schema.Image]) -> Leaf:
    """Works as `as_images`, for one leaf."""
    if leaf == schema.UNKNOWN:
        return leaf
    kind = image_kind(leaf)
    return replace(then(kind), is_clip=kind.is_clip, may_be_several=kind.may_be_several)


def for_each_image(fields: Fields, sample: Tree, change: Callable[[Path, Tree], Tree]) -> Tree:
    """Works as `for_each_leaf`. An empty list stays, and a stacked array is a list of images."""

    def change_images(path: Path, leaf: Tree) -> Tree:
        if isinstance(leaf, LazyImage):
            return change(path, leaf)
        if is_no_images(leaf):
            return leaf
        return tree.map_leaves(unstacked_image(leaf), change, path)

    return for_each_leaf(fields, sample, change_images)


def for_each_leaf(fields: Fields, sample: Tree, change: Callable[[Path, Tree], Tree]) -> Tree:
    """Changes every value in the parts that `fields` names, such as each frame of a list."""

    def change_leaf(path: Path, value: Tree) -> Tree:
        try:
            return change(path, value)
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(path)!r}", error) from None

    return fields.replace(sample, lambda path, part: tree.map_leaves(part, change_leaf, path))
