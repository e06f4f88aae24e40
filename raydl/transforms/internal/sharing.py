"""The `shared=` argument, which says which images of a sample get the same random draws."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raydl.core import arguments, schema, tree
from raydl.core.randomness import key as hashed
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage
from raydl.imaging.labels.unbound import leaves_within
from raydl.imaging.lazy_image import is_no_images

Shared = bool | str | Sequence[str]


class _List(NamedTuple):
    """Names a list. "image" is the one in that field, and "image.*" each list within that."""

    name: str
    field: Fields
    depth: int

    @classmethod
    def named(cls, name: str) -> "_List":
        field = name
        depth = 0
        while field.endswith(".*"):
            field = field.removesuffix(".*")
            depth += 1
        return cls(name, Fields(field), depth)

    def places_in(self, path: Path) -> list[int]:
        """Returns where in a path its positions stand, or would stand if the path went on."""
        ends = range(1, len(path) + 1)
        of_fields = (end for end in ends if end == 1 or isinstance(path[end - 1], str))
        return [end + self.depth for end in of_fields if self.field.matching(path[:end])]


class Sharing:
    """Gives each image the name of its view. Images of one view get the same draws."""

    def __init__(self, shared: object) -> None:
        self.is_total = False  # Whether a sample has one view.
        self._lists: list[_List] = []
        self._views: dict[Path, str] = {}
        if not isinstance(shared, str | list | tuple):
            self.is_total = arguments.flag("shared", shared)
            return
        names = [shared] if isinstance(shared, str) else shared
        if not names or not all(name and isinstance(name, str) for name in names):
            raise ArgumentTypeError(
                f"shared must be True, False, or the names of lists, not {shared!r}."
            )
        self._lists = list(map(_List.named, names))

    @property
    def names_lists(self) -> bool:
        return bool(self._lists)

    def view(self, path: Path) -> str:
        """Returns the path, with a star for each position in a list that shares its draws."""
        if self.is_total:
            return ""
        if path not in self._views:
            starred = {place for each in self._lists for place in each.places_in(path)}
            parts = ("*" if place in starred else part for place, part in enumerate(path))
            self._views[path] = tree.dotted(tuple(parts))
        return self._views[path]

    def views_of(self, images: Sequence[LabelledImage]) -> list[str]:
        """Returns the view of each image. Refuses a label that serves images of several."""
        views = [self.view(each.paths[IMAGE]) for each in images]
        by_id = {each.image.image_id: view for each, view in zip(images, views, strict=True)}
        for each, view in zip(images, views, strict=True):
            for name, label in each.labels.items():
                if any(by_id.get(other.image_id, view) != view for other in label.other_images):
                    raise serves_several_views(each.paths[name])
        return views

    def keys_of(self, images: Sequence[LabelledImage], keys: list[int]) -> list[int]:
        """Returns a random key for each image, given that of its sample."""
        return keys if self.is_total else list(map(hashed, keys, self.views_of(images)))

    def check(self, named: Iterable[Fields], fields: Schema) -> None:
        """Refuses a name that is no list of the parts that a step works on."""
        if not self._lists:
            return
        leaves: dict[Path, Tree] = {}
        for each in named:
            leaves |= leaves_within(fields, each)
        for wanted in self._lists:
            if not any(_runs_along(wanted, path, leaf) for path, leaf in leaves.items()):
                raise ArgumentError(
                    f"shared={wanted.name!r} names no list that holds this step's images. Those "
                    f"are {arguments.listed(list(map(tree.dotted, leaves)), 40)}."
                )


def serves_several_views(path: Path) -> LostBinding:
    return LostBinding(
        f"{tree.dotted(path)!r} serves several images, which get different draws. Give it one "
        "entry for each image, or name their list in shared=."
    )


def _runs_along(wanted: _List, path: Path, leaf: Tree) -> bool:
    """A clip is a list of frames, and a stacked array one of images."""
    places = wanted.places_in(path)
    if leaf == schema.UNKNOWN or is_no_images(leaf) or getattr(leaf, "may_be_several", False):
        return bool(places)
    is_clip = isinstance(leaf, schema.Image) and leaf.is_clip
    if is_clip and wanted.name == IMAGE:  # That name stands for the clips too.
        return True
    axes = max(len(leaf.shape) - 3, 0) if isinstance(leaf, schema.Array) else int(is_clip)
    return any(place < len(path) + axes for place in places)
