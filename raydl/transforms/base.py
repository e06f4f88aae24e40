"""What every transform is: a change of the schema, and the same change of each sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from raydl.core import arguments, schema, tree
from raydl.core.columns import Columns
from raydl.core.failure import Failure, attempt
from raydl.core.randomness import Draws
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging import followers, ops
from raydl.imaging.picture import Picture, Render, image_kind

Field = str | int | list[str | int] | list[str]


class Turn(NamedTuple):
    """One transform's turn with a batch."""

    keys: list[int]  # Each sample's, from its place in the run.
    number: int  # Among the transforms that are random in the same way, so others change no draw.
    name: str  # For messages.
    render: Render


class Transform(ABC):
    _random: ClassVar[str | None] = None  # "draws", or "globals" for seeded user code.
    _makes_pictures: ClassVar[bool] = True  # Without any such step, there is nothing to render.

    @abstractmethod
    def _check(self, fields: Tree) -> Tree | None:
        """The schema after this step, or `None` if only running it can tell.

        Raises `ArgumentError` if the step does not fit.
        """

    @abstractmethod
    def _apply(self, sample: Tree, key: int, number: int) -> Tree: ...

    def _apply_to_columns(self, columns: Columns) -> Columns | None:
        """The whole batch at once, if this step can do that."""
        return None

    def _run(self, samples: list[Any], turn: Turn) -> list[Any]:
        def apply(sample: Any, key: int) -> Any:
            if isinstance(sample, Failure):
                return sample
            result = attempt(self._apply, sample, key, turn.number)
            if isinstance(result, Failure) and isinstance(result.error, ArgumentError):
                return Failure(ArgumentError(f"{turn.name}: {result.error}"))
            return result

        return list(map(apply, samples, turn.keys))

    def __repr__(self) -> str:
        return arguments.as_call(self)


class ImageTransform(Transform):
    """Records operations on every image that `field` names, and moves what is bound to it."""

    def __init__(self, field: Field, shared: bool = True) -> None:
        self._fields = Fields(field)
        self._shared = arguments.flag("shared", shared)

    @abstractmethod
    def _ops(self, picture: Picture, draws: Draws) -> Iterable[ops.Op]: ...

    def _kind(self, before: schema.Image) -> schema.Image:
        """What the image is after this step. Raises `ArgumentError` if the step cannot take it."""
        return before

    def _check(self, fields: Tree) -> Tree:
        def after(_: Path, leaf: Any) -> Any:
            return leaf if leaf == schema.UNKNOWN else self._kind(image_kind(leaf))

        return for_each_leaf(self._fields, fields, after)

    def _apply(self, sample: Tree, key: int, number: int) -> Tree:
        moves: followers.Moves = {}

        def record(path: Path, value: Any) -> Any:
            if isinstance(value, followers.Follower):
                raise ArgumentError(
                    "it is bound to an image and follows that. Name only the image."
                )
            picture = Picture.of(value)
            kind = self._kind(picture.kind)
            draws = Draws(key, number, "" if self._shared else tree.dotted(path))
            for op in self._ops(picture, draws):
                if picture.leader and isinstance(op, ops.Geometric):
                    moves.setdefault(picture.leader, []).append(op)
                picture = picture.then(op, kind)
            return picture

        sample = for_each_leaf(self._fields, sample, record)
        return followers.move(sample, moves) if moves else sample


def for_each_leaf(fields: Fields, sample: Tree, change: Callable[[Path, Any], Any]) -> Tree:
    """Change every value in the parts that `fields` names, such as each frame of a list."""

    def change_leaf(path: Path, value: Any) -> Any:
        try:
            return change(path, value)
        except ArgumentError as error:
            raise ArgumentError(f"field {tree.dotted(path)!r}: {error}") from None

    return fields.replace(sample, lambda path, part: tree.map_leaves(part, change_leaf, path))
