"""Labels of any type, grouped by class."""

from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError


class Groups(NamedTuple):
    """The indices of all classes, one class after another, and how many each has."""

    members: np.ndarray
    sizes: np.ndarray
    names: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


def group(name: str, labels: object) -> Groups:
    """Classes come in sorted order, and a class's indices ascend."""
    values = arguments.vector(name, labels)
    missing = np.flatnonzero(_is_missing(values))
    if missing.size:
        raise ArgumentError(
            f"{name} has {missing.size} missing values, the first at index {missing[0]}. "
            "Give those samples a label, or leave them out with source.subset()."
        )
    if values.dtype == object:
        values = np.array(values.tolist())
        if values.ndim != 1 or values.dtype == object:
            raise ArgumentError(f"{name} must hold one number or string for each sample.")
    if values.dtype.kind in "iu" and values.size and 0 <= values.min() <= values.max() < 1 << 16:
        values = values.astype(np.uint16)  # NumPy sorts these in linear time.
    members = np.argsort(values, kind="stable")
    ordered = values[members]
    ends = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    names = np.concatenate([ordered[:1], ordered[ends]])
    return Groups(members, np.diff(ends, prepend=0, append=len(values)), names)


def _is_missing(values: np.ndarray) -> Any:
    if values.dtype != object:
        return values != values
    # By name, since pandas.NA will not be compared.
    return [not isinstance(v, str) and str(v) in ("None", "nan", "<NA>", "NaT") for v in values]
