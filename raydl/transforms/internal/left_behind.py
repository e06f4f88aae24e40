"""Refuses steps that would move an image and leave its twin, such as a depth map, where it is."""

from collections.abc import Sequence

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Path, Sample, Tree
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.unbound import MAIN_IMAGE, labels_in
from raydl.transforms.base import Step


def twins_in(sample: Sample, steps: Sequence[Step]) -> dict[Path, object]:
    """Finds the other Pillow or typed images of the main one's size, if a step moves just that.

    A list, as in `field=["image"]`, says that the user has chosen.
    """
    moved = [step.moves for step in steps if step.moves and not step.moves.is_list]
    if not any(fields.names == MAIN_IMAGE.names for fields in moved):
        return {}
    leaves = dict(tree.leaves(sample))
    labels = labels_in(leaves)
    sizes = {path: _size(leaf) for path, leaf in leaves.items() if path not in labels}
    main = {(path[:-1], size) for path, size in sizes.items() if size and MAIN_IMAGE.matching(path)}
    return {
        path: leaves[path]
        for path, size in sizes.items()
        if (path[:-1], size) in main and not MAIN_IMAGE.matching(path)
    }


def refuse_untouched(twins: dict[Path, object], result: Sample) -> None:
    """Raises if one of the twins is still unchanged in what the steps have made of the sample."""
    kept = {id(leaf) for _, leaf in tree.leaves(result)}
    for path, twin in twins.items():
        if id(twin) in kept:
            name = path[-1] if len(path) == 1 else tree.dotted(path)
            raise LostBinding(
                f"The transforms would move the image, but not field {name!r}, which is an image "
                f"of the same size. If it holds labels, start with Decode(masks={str(name)!r}). If "
                f'it is an image, give the geometric steps field=["image", {name!r}]. To leave it '
                'as it is, give them field=["image"].'
            )


def _size(value: Tree) -> tuple[int, int] | None:
    if schema.is_pillow_image(value):
        return value.height, value.width
    if tv_tensors.kind_of(value) == "Image":
        return value.shape[-2], value.shape[-1]
    return None
