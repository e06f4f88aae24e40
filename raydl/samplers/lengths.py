"""Finds and checks the lengths of the samples, which a sampler may state."""

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.samplers.wrapped import with_inner_samplers


def stated_lengths(sampler: object) -> np.ndarray | None:
    """Returns the sampler's `lengths`, or else the first among the samplers that it wraps."""
    for each in with_inner_samplers(sampler):
        lengths = getattr(each, "lengths", None)
        if lengths is not None:
            return as_lengths(lengths)
    return None


def as_lengths(given: ArrayLike) -> np.ndarray:
    values = arguments.vector("lengths", given)
    try:
        lengths = values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"lengths must all be numbers: {error}") from None
    if not len(lengths):
        raise ArgumentError("lengths is empty, so there is nothing to draw.")
    unusable = np.flatnonzero(~np.isfinite(lengths) | (lengths < 0))
    if unusable.size:
        raise ArgumentError(
            f"Length {unusable[0]} is {lengths[unusable[0]]}, and {unusable.size} of "
            f"{len(lengths)} are NaN, infinite or negative. Leave those out with source.subset()."
        )
    return lengths
