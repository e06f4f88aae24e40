"""Lets `RandomApply` and `RandomChoice` send the images of one sample down different branches.

Each branch that is chosen records its steps on the whole sample. Then every image is taken from
its own branch, with its labels.
"""

from collections.abc import Callable, Mapping, Sequence

from raydl.core import tree
from raydl.core.failure import Failure
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind
from raydl.imaging.labels.bound_field import is_label
from raydl.imaging.stacked import with_images_unstacked
from raydl.transforms.base import Step
from raydl.transforms.internal.sharing import serves_several_views


def prepared(sample: Tree, steps: Sequence[Step]) -> Tree:
    """Gives a sample the form that the steps would, so that all branches have it in common."""
    for step in steps:
        if fields := step.fields or step.moves:
            fields.first(sample)
            if step.random != "map":
                sample = with_images_unstacked(fields, sample)
        if step.moves and unbound.may_hold_labels([sample]):
            sample = auto_bind(sample, step.moves)
    return sample


def merged(sample: Tree, results: Mapping[int, Tree], branch_of: Callable[[Path], int]) -> Tree:
    """Makes one sample of the branches' results, which are given by their numbers."""
    for result in results.values():
        if isinstance(result, Failure):
            return result
        if isinstance(result, dict) and result.keys() != sample.keys():
            raise ArgumentError("a branch changes the sample's fields. That needs shared=True.")
    leaves = dict(tree.leaves(sample))
    paths_by_id = {
        leaf.image_id: path
        for path, leaf in leaves.items()
        if getattr(leaf, "image_id", None) and not is_label(leaf)
    }
    any_result = next(iter(results.values()), sample)

    def chosen(path: Path, leaf: Tree) -> Tree:
        paths = [path]
        if is_label(leaf) and leaf.image_id in paths_by_id:
            ids = [leaf.image_id, *(other.image_id for other in leaf.other_images)]
            paths = [paths_by_id[each] for each in ids if each in paths_by_id]
        own_results = [results.get(number, any_result) for number in set(map(branch_of, paths))]
        if not all(tree.has(result, path) for result in own_results):
            raise ArgumentError(f"a branch removed {tree.dotted(path)!r}. That needs shared=True.")
        first, *others = (tree.get(result, path) for result in own_results)
        if any(other is not first for other in others):
            raise serves_several_views(path)
        return first

    return tree.map_leaves(sample, chosen)
