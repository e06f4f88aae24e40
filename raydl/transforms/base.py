"""What every transform is: a change of the schema, and the same change of each sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from raydl import arguments, schema, tree
from raydl.errors import ArgumentError
from raydl.randomness import Draws
from raydl.transforms.pixels import ops
from raydl.transforms.pixels.picture import Picture, image_kind
from raydl.tree import Fields, Path, Tree

Field = str | int | list[str | int] | list[str]


class Turn(NamedTuple):
    """One transform's turn with one sample."""

    key: int  # The sample's, from its place in the run.
    number: int  # Among the random transforms, so that adding any other changes no draw.


class Transform(ABC):
    _random: ClassVar[bool] = False

    @abstractmethod
    def _check(self, fields: Tree) -> Tree:
        """The schema after this step. Raises `ArgumentError` if the step does not fit."""

    @abstractmethod
    def _apply(self, sample: Tree, turn: Turn) -> Tree: ...

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"


class ImageTransform(Transform):
    """Records operations on every image that `field` names."""

    def __init__(self, field: Field, shared: bool = True) -> None:
        self._fields = Fields(field)
        self._shared = arguments.flag("shared", shared)

    @abstractmethod
    def _ops(self, picture: Picture, draws: Draws) -> Iterable[ops.Op]: ...

    def _kind(self, before: schema.Image) -> schema.Image:
        """What the image is after this step. Raises `ArgumentError` if the step cannot take it."""
        return before

    def _check(self, fields: Tree) -> Tree:
        return for_each_leaf(self._fields, fields, lambda _, leaf: self._kind(image_kind(leaf)))

    def _apply(self, sample: Tree, turn: Turn) -> Tree:
        def record(path: Path, value: Any) -> Picture:
            picture = Picture.of(value)
            kind = self._kind(picture.kind)
            draws = Draws(turn.key, turn.number, "" if self._shared else tree.dotted(path))
            for op in self._ops(picture, draws):
                picture = picture.then(op, kind)
            return picture

        return for_each_leaf(self._fields, sample, record)


def for_each_leaf(fields: Fields, sample: Tree, change: Callable[[Path, Any], Any]) -> Tree:
    """Change every value in the parts that `fields` names, such as each frame of a list."""

    def change_leaf(path: Path, value: Any) -> Any:
        try:
            return change(path, value)
        except ArgumentError as error:
            raise ArgumentError(f"field {tree.dotted(path)!r}: {error}") from None

    return fields.replace(sample, lambda path, part: tree.map_leaves(part, change_leaf, path))
