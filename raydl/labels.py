"""Labels of any type, grouped by class."""

from typing import Any, NamedTuple

import numpy as np

from raydl import arguments
from raydl.errors import ArgumentError


class Groups(NamedTuple):
    """The indices of all classes, one class after another, and how many each has."""

    members: np.ndarray
    sizes: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


def group(name: str, labels: Any) -> Groups:
    """Classes come in sorted order, and a class's indices ascend."""
    values = arguments.vector(name, labels)
    try:
        missing = np.flatnonzero((values != values) | np.equal(values, np.array(None)))
    except TypeError:  # pandas.NA will not be compared.
        missing = np.flatnonzero([str(value) == "<NA>" for value in values])
    if missing.size:
        raise ArgumentError(
            f"{name} has {missing.size} missing values, the first at index {missing[0]}. "
            "Give those samples a label, or leave them out with source.subset()."
        )
    if values.dtype == object:
        values = np.array(values.tolist())
        if values.ndim != 1 or values.dtype == object:
            raise ArgumentError(f"{name} must hold one number or string for each sample.")
    _, sizes = np.unique(values, return_counts=True)
    return Groups(np.argsort(values, kind="stable"), sizes)
