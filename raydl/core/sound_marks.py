"""A sound or a spectrogram carries a mark with what its numbers do not show.

So `LogMel` can refuse another sample rate, and a mask can leave out the silence that was appended.
A user's function gets plain arrays, and its results are marked again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Columns, PerSample
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError

_ATTRIBUTE = "_sound_mark"
_ALIVE: WeakValueDictionary[int, Any] = WeakValueDictionary()  # The marked arrays, by their IDs.


class Mark(NamedTuple):
    rate: int | None = None  # Of a sound. It outlives any change that a function makes.
    real_length: int | None = None  # Where the padding begins along time, if there is any.
    is_spectrogram: bool = False
    time_axis: int = -1  # It is -2 once a function has transposed a spectrogram.


NO_MARK = Mark()


class MarkedArray(np.ndarray):
    """An array that can carry a mark. Slices and results of arithmetic do not inherit it."""

    def copy(self, order: Any = "C") -> Any:
        return marked(np.array(self, order=order), mark_of(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array if array is self else np.asarray(array)[()]

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return marked, (np.asarray(self), mark_of(self))


def mark_of(value: object) -> Mark:
    return getattr(value, _ATTRIBUTE, NO_MARK)


def kind_of(value: object) -> schema.Leaf:
    """Works as `schema.kind_of`, and knows spectrograms."""
    kind = schema.kind_of(value)
    mark = mark_of(value)
    if isinstance(kind, schema.Array) and mark.is_spectrogram:
        return schema.Spectrogram(kind.dtype, kind.shape, mark.time_axis)
    return kind


def marked(array: Any, mark: Mark) -> Any:
    """Returns a view of an array or a tensor, with this mark in the place of any other."""
    if schema.is_tensor(array):
        view = array.detach()
    elif mark == NO_MARK:
        return np.asarray(array)
    else:
        view = array.view(MarkedArray)
    if mark != NO_MARK:
        setattr(view, _ATTRIBUTE, mark)
        _ALIVE[id(view)] = view
    return view


def may_exist() -> bool:
    """Returns whether this process holds a mark. If not, no sample need be searched for one."""
    return bool(_ALIVE)


def padded(samples: np.ndarray, length: int) -> np.ndarray:
    """Cuts the last axis to `length`, or appends silence up to it."""
    if samples.shape[-1] >= length:
        return samples[..., :length].copy()  # A view would keep the whole sound in memory.
    sound = np.zeros((*samples.shape[:-1], length), samples.dtype)
    sound[..., : samples.shape[-1]] = samples
    return sound


def marked_in(sample: Tree) -> dict[Path, Any]:
    return {path: leaf for path, leaf in tree.leaves(sample) if mark_of(leaf) != NO_MARK}


def without_marks(sample: Tree) -> Tree:
    """Returns a copy of the tree whose arrays are plain views."""

    def plain(_: Path, leaf: object) -> object:
        return leaf if mark_of(leaf) == NO_MARK else marked(leaf, NO_MARK)

    return tree.map_leaves(sample, plain)


def without_rates(samples: Columns) -> Columns:
    """Makes plain arrays of the sounds that no collator needs a mark of. Those join faster."""

    def plain(path: Path, leaf: object) -> object:
        if isinstance(leaf, PerSample):
            return PerSample(list(map(plain_row, leaf.values)))
        return marked(leaf, NO_MARK) if _has_only_a_rate(leaf) else leaf

    def plain_row(row: Tree) -> Tree:
        return tree.map_leaves(row, plain) if marked_in(row) else row

    if not may_exist():
        return samples
    return Columns(tree.map_leaves(samples.fields, plain), len(samples))


def carried_over(before: Tree, after: Tree) -> Tree:
    """Marks the arrays that a step has made of marked ones, under the same name or a new one."""
    sources = marked_in(before)
    if not sources:
        return after

    def carry(path: Path, new: Any) -> Any:
        if not _is_array(new) or mark_of(new) != NO_MARK:
            return new
        if path in sources:
            mark = _mark_after(sources[path], new)
        elif "float" in str(new.dtype) and not _has_array(before, path):
            mark = _mark_under_a_new_name(list(sources.values()), new)
        else:
            return new
        return new if mark == NO_MARK else marked(new, mark)

    return tree.map_leaves(after, carry)


def carried_over_rows(before: Sequence[Tree], after: Sequence[Tree], function: object) -> list[Any]:
    """Does the same for a function that may drop, repeat or reorder rows, by the arrays' values."""
    arrays = [array for row in before for array in marked_in(row).values()]
    by_content = {_digest(array): mark_of(array) for array in arrays}
    padded_shapes = {tuple(each.shape) for each in arrays if mark_of(each).real_length is not None}
    paths = {path for row in before for path in marked_in(row)}

    def carry(path: Path, new: Any) -> Any:
        if not _is_array(new):
            return new
        if mark := by_content.get(_digest(new)):
            return marked(new, mark)
        if path in paths and tuple(new.shape) in padded_shapes:
            raise ArgumentError(
                f"{function!r} changes the padded sounds of {tree.dotted(path)!r}, and their masks "
                "cannot follow through sources.batched. Use T.Map(fn, batched=True)."
            )
        if "float" not in str(new.dtype):
            return new
        return marked(new, Mark(_common_rate(arrays)))

    return [tree.map_leaves(row, carry) for row in after]


def _mark_after(old: Any, new: Any) -> Mark:
    mark = mark_of(old)
    if mark.is_spectrogram:
        return _spectrogram_mark_after(old, new)
    if mark.real_length is None or new.shape[-1:] != old.shape[-1:]:
        return Mark(mark.rate)
    padding = new[..., mark.real_length :]
    holds_no_signal = (padding == padding[..., :1]).all()
    return mark if holds_no_signal else Mark(mark.rate)


def _spectrogram_mark_after(old: Any, new: Any) -> Mark:
    """It stays a spectrogram as long as it keeps its number of frames, or of bands."""
    if new.ndim < 2:
        return NO_MARK
    mark = mark_of(old)
    frames = old.shape[mark.time_axis]
    bands = old.shape[_other_axis(mark.time_axis)]
    if _is_transposed(old, new):
        mark = mark._replace(time_axis=_other_axis(mark.time_axis))
    if new.shape[mark.time_axis] == frames:
        return mark
    if new.shape[_other_axis(mark.time_axis)] == bands:
        return mark._replace(real_length=None)
    return NO_MARK


def _other_axis(axis: int) -> int:
    return -2 if axis == -1 else -1


def _is_transposed(old: Any, new: Any) -> bool:
    """Where a sound happens to have as many frames as bands, only the values can tell."""
    rows, columns = old.shape[-2:]
    if rows != columns:
        return bool(new.shape[-2] != rows and new.shape[-1] != columns)
    side = min(rows, *new.shape[-2:])
    if 0 in new.shape:
        return False
    corners = [_as_numpy(each[..., :side, :side]).reshape(-1, side, side)[0] for each in (old, new)]
    before, after = (corner - corner.mean(dtype=float) for corner in corners)
    return bool((before.T * after).sum() > (before * after).sum())


def _mark_under_a_new_name(sources: list[Any], new: Any) -> Mark:
    shapes = {tuple(new.shape), tuple(new.shape[::-1])}
    marks = {_mark_after(old, new) for old in sources if tuple(old.shape) in shapes}
    return marks.pop() if len(marks) == 1 else Mark(_common_rate(sources))


def _common_rate(arrays: list[Any]) -> int | None:
    rates = {mark_of(array).rate for array in arrays} - {None}
    return rates.pop() if len(rates) == 1 else None


def _has_only_a_rate(value: object) -> bool:
    mark = mark_of(value)
    return mark.rate is not None and mark == Mark(mark.rate)


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or schema.is_tensor(value)) and value.ndim > 0


def _has_array(sample: Tree, path: Path) -> bool:
    return tree.has(sample, path) and _is_array(tree.get(sample, path))


def _as_numpy(array: Any) -> np.ndarray:
    return array.double().numpy(force=True) if schema.is_tensor(array) else np.asarray(array)


def _digest(array: Any) -> tuple[tuple[int, ...], bytes]:
    values = array.numpy(force=True) if schema.is_tensor(array) else array
    return values.shape, hashlib.sha1(values.tobytes(), usedforsecurity=False).digest()
