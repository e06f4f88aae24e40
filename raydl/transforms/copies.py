"""Warns when the copies that `Rename` makes would come out the same."""

from collections.abc import Sequence

from raydl.core import arguments
from raydl.errors import warn
from raydl.transforms.base import BuiltInTransform, step_of
from raydl.transforms.structure import Rename


def warn_of_equal_copies(transforms: Sequence[BuiltInTransform]) -> None:
    for place, transform in enumerate(transforms):
        for names in transform.names.values() if isinstance(transform, Rename) else ():
            if len(names) > 1 and _are_drawn_alike(names, transforms[place + 1 :]):
                warn(
                    f"The copies {arguments.listed(names)} get the same random draws, and so come "
                    "out identical. For different ones, use T.Views, or set shared=False."
                )


def _are_drawn_alike(names: Sequence[str], later: Sequence[BuiltInTransform]) -> bool:
    is_random = False
    for step in map(step_of, later):
        if step.fields is None:
            if step.random and not step.inner:  # A user's function may tell them apart.
                return False
            continue
        matches = {bool(step.fields.matching((name,))) for name in names}
        if len(matches) > 1 or (matches == {True} and step.random and not step.is_shared):
            return False
        is_random |= matches == {True} and step.random == "draws"
    return is_random
