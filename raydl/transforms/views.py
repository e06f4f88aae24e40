"""The step that makes several augmented views of one decoded image."""

from collections.abc import Mapping
from functools import partial

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, map_labelled_images
from raydl.imaging.labels.moving import as_copy
from raydl.imaging.materializing import render_in_place
from raydl.imaging.stacked import with_images_unstacked
from raydl.transforms.base import FieldNames, Step, for_each_image
from raydl.transforms.internal.container import Container, Transforms
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps

_IMAGE = Fields(IMAGE)


class Views(Container):
    """Make several augmentations of an image from one decode, each with draws of its own.

    Each name becomes a field in the image's place. Its steps see the image as "image". A field
    that is bound to the image, such as "boxes", becomes "<name>_boxes" for each view.

    Example:
        crop = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        [T.Decode(), T.Views({"weak": crop, "strong": [*crop, T.RandAugment()]})]
    """

    def __init__(self, views: Mapping[str, Transforms], field: FieldNames = "image") -> None:
        if not isinstance(views, Mapping) or set(map(type, views)) != {str}:
            raise ArgumentTypeError(f'Views takes a dict like {{"weak": steps}}, not {views!r}.')
        self.views = {name: Steps(steps, repr(name)) for name, steps in views.items()}
        self.field = Fields(field)
        self._branches = list(self.views.values())
        if any(branch.group > 1 for branch in self._branches):
            raise ArgumentError(
                "A step that mixes samples goes after Views, with field= its names."
            )

    def _step(self) -> Step:
        return super()._step()._replace(moves=self.field)

    def _check(self, fields: Schema) -> None:
        """Only a sample can tell which fields are bound to the image."""

        def check(path: Path, leaf: Leaf) -> None:
            for branch in self._branches:
                branch.check_all({IMAGE: leaf})
            _splice(fields, path, dict.fromkeys(self.views))

        fields = with_images_unstacked(self.field, fields)
        for_each_image(self.field, fields, check)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        def run(images: list[LabelledImage], rows: list[int]) -> list[Tree]:
            decoded = render_in_place([image.values for image in images], context.render, _IMAGE)
            own_context = context.of(rows)
            by_view = [self._run_branch(n, decoded, own_context) for n in range(len(self.views))]
            return [_unless_failed(views) for views in zip(*by_view, strict=True)]

        return map_labelled_images(samples, self.field, run, self._merge)

    def _merge(self, image: LabelledImage, sample: Tree, views: tuple[Tree, ...]) -> Tree:
        for field, path in image.paths.items():
            new_fields = {}
            for view_name, view in zip(self.views, views, strict=True):
                name = view_name if field == IMAGE else f"{view_name}_{field}"
                new_fields[name] = as_copy(view[field], view_name)
            sample = _splice(sample, path, new_fields)
        return sample


def _unless_failed(views: tuple[Row, ...]) -> tuple[Row, ...] | Failure:
    return next((view for view in views if isinstance(view, Failure)), views)


def _splice(sample: Tree, path: Path, new_fields: dict[str, Tree]) -> Tree:
    """Puts several fields in the place of one."""
    return tree.update(sample, path[:-1], partial(_splice_into, old=path[-1], new=new_fields))


def _splice_into(parent: Tree, old: str | int, new: dict[str, Tree]) -> Tree:
    """An item of a list becomes a dict of its views, and an item of a tuple several items."""
    if isinstance(parent, list):
        return tree.rebuild(parent, [*parent[: int(old)], new, *parent[int(old) + 1 :]])
    if isinstance(parent, tuple):
        return (*parent[: int(old)], *new.values(), *parent[int(old) + 1 :])
    for name in new:
        if name in parent and name != old:
            raise ArgumentError(f"a view would overwrite the field {name!r}.")
    spliced = {}
    for name, value in parent.items():
        if name == old:
            spliced.update(new)
        else:
            spliced[name] = value
    return spliced
