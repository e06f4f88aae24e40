"""Random numbers for a function of whole columns, which must not depend on the rows beside."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydl.core import arguments
from raydl.core.randomness import derive, key, uniforms
from raydl.errors import ArgumentError, ArgumentTypeError


class RowGenerator:
    """The `rng` of a batched `Map`. Each method returns an array of shape `(rows, *shape)`.

    A row's entry depends only on the row's place in the run, and on how many calls came before.

    Example:
        def with_noise(columns, rng: T.RowGenerator):
            return {"price": columns["price"] + 0.1 * rng.normal()}

        T.Map(with_noise, batched=True, columns=["price"])
    """

    def __init__(self, keys: NDArray[np.uint64], number: int) -> None:
        self._keys = derive(keys, key("columns", number) >> 1)
        self._calls = 0

    def random(self, *shape: int) -> NDArray[np.float64]:
        """Returns floats from 0 up to, but not including, 1."""
        return uniforms(self._next_keys(shape), 0)

    def integers(self, low: ArrayLike, high: ArrayLike, *shape: int) -> NDArray[np.int64]:
        """Returns integers from `low` to `high - 1`. A bound may have an entry for each row."""
        lows = self._bound("low", low, axes=len(shape))
        highs = self._bound("high", high, axes=len(shape))
        if (highs <= lows).any():
            raise ArgumentError("rng.integers needs high to be above low.")
        counts = (highs - lows).view(np.uint64)
        offsets = self._next_keys(shape) % counts
        return lows + offsets.view(np.int64)

    def normal(self, *shape: int) -> NDArray[np.float64]:
        """Returns normally distributed floats, with a mean of 0 and a standard deviation of 1."""
        keys = self._next_keys(shape)
        radius = np.sqrt(-2 * np.log1p(-uniforms(keys, 0)))
        angle = 2 * np.pi * uniforms(keys, 1)
        return radius * np.cos(angle)

    def _next_keys(self, shape: tuple[int, ...]) -> NDArray[np.uint64]:
        keys = derive(self._keys, self._calls)
        self._calls += 1
        # Axis by axis, so that a longer axis changes none of the entries that a shorter one has.
        for side in shape:
            length = arguments.integer("A side of shape", side)
            keys = derive(keys[..., None], np.arange(length))
        return keys

    def _bound(self, name: str, bound: ArrayLike, axes: int) -> NDArray[np.int64]:
        values = np.asarray(bound)
        is_int64 = values.dtype.kind in "iu" and values.max(initial=0) <= np.iinfo(np.int64).max
        if not is_int64 or values.shape not in ((), self._keys.shape):
            raise ArgumentTypeError(
                f"{name} must be an int64, or have one for each row, but is {bound!r:.60}."
            )
        return values.astype(np.int64).reshape(-1, *[1] * axes)
