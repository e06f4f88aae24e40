from collections.abc import Sequence
from typing import Any

import numpy as np

from raydl.batching.collation import Collator
from raydl.batching.results import PaddedBatch
from raydl.batching.stacking import as_arrays, as_jagged, require_alike
from raydl.core import arguments, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Jagged, rows_of
from raydl.errors import ArgumentError
from raydl.imaging.picture import Pixels


class Padded(Collator):
    """Pads a field to its longest row, and adds `<field>_mask`, which is True at real values.

    Sequences, such as tokens and boxes, are padded along their first axis; images along their
    height and width. Outside a dict, the result is the pair `(values, mask)`.

    Args:
        side: Where the padding goes, "right" or "left".
        max_length: Longer rows are cut to this.
        keep: Which end of a cut row stays, "start" or "end".
        value: What to pad with.
        multiple: The padded length is rounded up to a multiple of this.
        mask: False leaves the mask out.
        dims: The axes of a sample to pad, where the above guesses wrong.

    Example:
        collate={"history": collate.Padded(side="left", max_length=200, keep="end")}
    """

    def __init__(
        self,
        side: str = "right",
        max_length: int | None = None,
        keep: str = "start",
        value: float = 0,
        multiple: int = 1,
        mask: bool = True,
        dims: Sequence[int] | None = None,
    ) -> None:
        self.side = arguments.choice("side", side, ("right", "left"))
        self.max_length = arguments.optional_integer("max_length", max_length, 1)
        self.keep = arguments.choice("keep", keep, ("start", "end"))
        if value == value and not isinstance(value, bool):  # NaN and False are fine as they are.
            arguments.number("value", value)
        self.value = value
        self.multiple = arguments.integer("multiple", multiple, 1)
        self.mask = arguments.flag("mask", mask)
        self.dims = None if dims is None else sorted(arguments.integers("dims", dims).tolist())

    def _collate(self, column: Any, pool: BufferPool) -> Any:
        if isinstance(column, Jagged) and self.dims in (None, [0]):
            padded = self._pad_rows(column, pool)
        else:
            values = rows_of(column, len(column))
            arrays = as_arrays(values)
            dims = self.dims or _dims_to_pad(values, arrays)
            if not all(0 <= dim < arrays[0].ndim for dim in dims):
                raise ArgumentError(f"dims={dims} does not fit the shape {arrays[0].shape}.")
            if dims == [0]:
                padded = self._pad_rows(as_jagged(arrays), pool)
            else:
                padded = self._pad_boxes(arrays, dims, pool)
        return padded if self.mask else padded.values

    def _pad_rows(self, rows: Jagged, pool: BufferPool) -> PaddedBatch:
        lengths = np.minimum(rows.lengths, self.max_length or len(rows.values))
        if (lengths < rows.lengths).any():
            rows = rows.parts(
                rows.offsets[:-1] if self.keep == "start" else rows.offsets[1:] - lengths, lengths
            )
        places = np.arange(self._rounded(lengths.max()))
        mask = (places if self.side == "right" else places[::-1]) < lengths[:, None]
        padded = self._filled((*mask.shape, *rows.values.shape[1:]), rows.values.dtype, pool)
        padded[mask] = rows.values
        return PaddedBatch(padded, mask)

    def _pad_boxes(
        self, arrays: list[np.ndarray], dims: list[int], pool: BufferPool
    ) -> PaddedBatch:
        """Other axes grow too where they must, such as the count of instance masks."""
        require_alike(arrays, lambda array: array.ndim, "a number of axes of", "")
        cut = (
            slice(self.max_length) if self.keep == "start" else slice(-(self.max_length or 0), None)
        )
        axes = range(arrays[0].ndim)
        arrays = [array[tuple(cut if a in dims else slice(None) for a in axes)] for array in arrays]
        largest = np.max([array.shape for array in arrays], axis=0).tolist()
        shape = [self._rounded(n) if axis in dims else n for axis, n in enumerate(largest)]
        padded = self._filled((len(arrays), *shape), arrays[0].dtype, pool)
        mask = np.zeros((len(arrays), *(shape[dim] for dim in dims)), bool)
        for row, array in enumerate(arrays):
            place = [
                slice(shape[axis] - n, None) if self.side == "left" and axis in dims else slice(n)
                for axis, n in enumerate(array.shape)
            ]
            padded[row][tuple(place)] = array
            mask[row][tuple(place[dim] for dim in dims)] = True
        return PaddedBatch(padded, mask)

    def _rounded(self, length: int) -> int:
        return -(-int(length) // self.multiple) * self.multiple

    def _filled(self, shape: tuple[int, ...], dtype: np.dtype, pool: BufferPool) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            value = np.array(self.value).astype(dtype)
        if dtype.kind in "biu" and value != self.value:
            raise ArgumentError(
                f"Padded(value={self.value}) does not fit in {dtype}. Cast the field."
            )
        padded = pool.empty(shape, dtype)
        padded.fill(value)
        return padded


def _dims_to_pad(values: list[Any], arrays: list[np.ndarray]) -> list[int]:
    first = arrays[0]
    if isinstance(values[0], Pixels) or schema.is_pillow_image(values[0]):
        return [first.ndim - 2, first.ndim - 1]
    if first.ndim == 3:
        if first.shape[0] in (1, 3, 4) and all(_is_chw(array, first.shape[0]) for array in arrays):
            return [1, 2]
        if first.dtype == np.uint8 and first.shape[2] in (1, 3, 4):
            return [0, 1]
    return [0]


def _is_chw(array: np.ndarray, channels: int) -> bool:
    """Keypoints have three axes too, but end in two or three coordinates."""
    return array.ndim == 3 and array.shape[0] == channels and array.shape[2] > 3
