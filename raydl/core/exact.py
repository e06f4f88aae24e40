"""Numbers as arrays, with no integer rounded on the way."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

LARGEST_EXACT = 1 << 53  # float64 holds every integer up to this one.


class Rounded(ArithmeticError):
    """An integer would change."""

    def __init__(self, value: int, dtype: DTypeLike) -> None:
        super().__init__(value, np.dtype(dtype).name)
        self.value = value

    def __str__(self) -> str:
        return f"{self.args[1]} would round the integer {self.value}"


def as_array(values: object) -> np.ndarray:
    """NumPy would make floats of integers beside a float, and of 2**63 beside a small integer."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or hasattr(values, "dtype") or not is_large(array).any():
        return array
    given = np.array(values, object)
    whole = [int(value) for value in given.flat if isinstance(value, numbers.Integral)]
    if len(whole) == given.size and min(whole) >= 0:
        return np.array(whole, np.uint64).reshape(array.shape)
    for value in whole:
        if int(array.dtype.type(value)) != value:
            raise Rounded(value, array.dtype)
    return array


def astype(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype, copy=False)
    if array.dtype.kind in "iuO" and result.dtype.kind == "f":
        large = is_large(result)
        for before, after in zip(array[large].tolist(), result[large].tolist(), strict=True):
            if isinstance(before, int) and before != after:
                raise Rounded(before, dtype)
    return result


def as_floats(value: Any) -> Any:
    """Makes floats of integers and bools, also in lists and arrays, unless that would round one."""
    if type(value) is list:
        return value if set(map(type, value)) <= {float} else list(map(as_floats, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        floats = value.astype(np.float64)
        return value if is_large(floats).any() else floats
    if isinstance(value, int | np.integer | np.bool_) and abs(int(value)) <= LARGEST_EXACT:
        return float(value)
    return value


def common_dtype(arrays: list[np.ndarray]) -> np.dtype:
    """NumPy's, except that int64 and uint64 stay integers where one of them holds all values."""
    dtypes = {array.dtype for array in arrays}
    common = np.result_type(*dtypes)
    if common.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
        if all(array.min(initial=0) >= 0 for array in arrays):
            return np.dtype(np.uint64)
        if all(int(array.max(initial=0)) < 1 << 63 for array in arrays):
            return np.dtype(np.int64)
    return common


def is_large(floats: np.ndarray) -> np.ndarray:
    """Where this type no longer has every integer."""
    return np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)
