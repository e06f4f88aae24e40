"""Numbers as arrays, with no integer rounded on the way."""

import numbers

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class Rounded(ArithmeticError):
    """An integer would change."""

    def __init__(self, value: int, dtype: DTypeLike) -> None:
        super().__init__(value, np.dtype(dtype).name)
        self.value = value

    def __str__(self) -> str:
        return f"{self.args[1]} would round the integer {self.value}"


def as_array(values: ArrayLike) -> np.ndarray:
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
