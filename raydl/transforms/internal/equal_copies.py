"""Refuses random steps that would leave the copies that `Rename` makes all the same."""

from collections.abc import Sequence

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.transforms.base import BuiltInTransform, step_of
from raydl.transforms.rename import Rename


def refuse_equal_copies(transforms: Sequence[BuiltInTransform]) -> None:
    for index, transform in enumerate(transforms):
        if not isinstance(transform, Rename):
            continue
        for names in transform.names.values():
            if len(names) > 1 and _are_drawn_alike(names, transforms[index + 1 :]):
                raise ArgumentError(
                    f"The copies {arguments.listed(names)} get the same random draws, and so come "
                    "out identical. For different ones, use T.Views, or set shared=False. For "
                    "identical ones, put Rename after the random steps."
                )


def _are_drawn_alike(names: Sequence[str], later: Sequence[BuiltInTransform]) -> bool:
    """Returns whether the later steps are random, but treat all of these fields the same."""
    is_random = False
    for transform in later:
        step = step_of(transform)
        fields = step.fields or getattr(transform, "field", None)
        if fields is None:
            # A user's function may tell them apart, and so may their new names.
            if isinstance(transform, Rename) or (step.random and not step.inner):
                return False
            continue
        matches = {bool(fields.matching((name,))) for name in names}
        if len(matches) > 1 or (matches == {True} and step.random and not step.is_shared):
            return False
        is_random |= matches == {True} and step.random == "draws"
    return is_random
