"""Records the values of samples and batches, so that two runs can be compared byte for byte."""

import hashlib
import numbers
import pickle
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raydl.batching.results import RaggedBatch
from raydl.core import holdings, tree
from raydl.core.schema import is_tensor

_MOST_BYTES_KEPT = 1 << 14  # Of one value. A run's images would not fit into memory.
_ITEMS_SHOWN = 6
_CHARACTERS_SHOWN = 80


class Value(NamedTuple):
    """A leaf of a sample. Two are equal if their kinds and digests are."""

    kind: str  # Such as "float32[3, 8, 8]" or "str".
    digest: str
    items: np.ndarray | str  # All of them, or else the first few.


Fields = dict[str, Value]  # By dotted path.


class Difference(NamedTuple):
    field: str
    expected: str
    found: str


def record(sample: object) -> Fields:
    """Returns the sample's leaves. A null counts as absent, as it does in a batch."""
    return {tree.dotted(path): value for path, value in _leaves(sample, (), ())}


def row_of(batch: Any, row: int) -> object:
    """Returns one row of a batch of NumPy arrays."""
    if isinstance(batch, RaggedBatch):
        return batch.values[batch.offsets[row] : batch.offsets[row + 1]]
    if tree.is_branch(batch):
        return {name: row_of(column, row) for name, column in tree.children(batch)}
    return batch[row]


def first_difference(expected: Fields, found: Fields) -> Difference | None:
    for field in {**expected, **found}:
        ours = expected.get(field)
        theirs = found.get(field)
        if ours is None or theirs is None or ours.kind != theirs.kind:
            return Difference(field, _with_kind(ours), _with_kind(theirs))
        if ours.digest != theirs.digest:
            return _first_other_item(field, ours, theirs)
    return None


def _leaves(
    node: Any, path: tree.Path, ancestors: tuple[int, ...]
) -> Iterator[tuple[tree.Path, Value]]:
    if node is None or id(node) in ancestors:
        return
    if isinstance(node, str | bytes):
        yield path, _of_text(node)
    elif (array := _as_array(node)) is not None:
        yield path, _of_array(array)
    elif (children := _children(node)) is not None:
        for name, child in children:
            yield from _leaves(child, (*path, name), (*ancestors, id(node)))
    else:
        yield path, Value(type(node).__name__, _digest(pickle.dumps(node)), repr(node))


def _as_array(node: Any) -> np.ndarray | None:
    """Returns numbers, tensors, Pillow images and flat lists of numbers as arrays."""
    if isinstance(node, np.number | np.bool_):
        return np.asarray(node)
    if is_tensor(node):
        node = node.detach().cpu()
        try:
            return node.numpy()
        except TypeError:  # NumPy lacks bfloat16 and the like, whose values float32 holds.
            return node.float().numpy()
    if isinstance(node, list):
        is_array = all(isinstance(item, numbers.Number) for item in node)
    else:
        is_array = isinstance(node, numbers.Number) or hasattr(node, "__array_interface__")
    if not is_array:
        return None
    array = np.asarray(node)
    return None if array.dtype.kind in "OUS" else array


def _children(node: Any) -> list[tuple[Any, object]] | None:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, np.ndarray):
        return list(enumerate(np.atleast_1d(node).tolist()))
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    if isinstance(node, set | frozenset):
        return list(enumerate(sorted(node, key=repr)))
    if callable(node):  # Only its name is data.
        return [("name", getattr(node, "__name__", type(node).__name__))]
    return list(holdings.attributes_of(node).items()) or None


def _of_text(text: str | bytes) -> Value:
    if isinstance(text, bytes):
        return _of_array(np.frombuffer(text, np.uint8))._replace(kind=f"{len(text)} bytes")
    return Value("str", _digest(text.encode(errors="backslashreplace")), text[:_MOST_BYTES_KEPT])


def _of_array(array: np.ndarray) -> Value:
    kind = _kind(array.dtype, array.shape)
    items = array if array.nbytes <= _MOST_BYTES_KEPT else array.flat[:_ITEMS_SHOWN]
    return Value(kind, _digest(array.tobytes()), items.copy())


@lru_cache(1024)
def _kind(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return f"{dtype.name}{list(shape)}" if shape else dtype.name


def _digest(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()


def _first_other_item(field: str, ours: Value, theirs: Value) -> Difference:
    if isinstance(ours.items, np.ndarray) and isinstance(theirs.items, np.ndarray):
        is_whole = ours.items.ndim and ours.kind == _kind(ours.items.dtype, ours.items.shape)
        for index in np.ndindex(ours.items.shape) if is_whole else ():
            expected = ours.items[index]
            found = theirs.items[index]
            if expected.tobytes() != found.tobytes():
                return Difference(f"{field}{list(index)}", str(expected), str(found))
    if _shown(ours) != _shown(theirs):
        return Difference(field, _shown(ours), _shown(theirs))
    return Difference(field, _with_digest(ours), _with_digest(theirs))


def _shown(value: Value) -> str:
    items = value.items
    if isinstance(items, str):
        return repr(items[:_CHARACTERS_SHOWN]) + "..." * (len(items) > _CHARACTERS_SHOWN)
    if not items.ndim:
        return str(items)
    first = ", ".join(map(str, items.flat[:_ITEMS_SHOWN]))
    return f"[{first}, ...]" if items.size >= _ITEMS_SHOWN else f"[{first}]"


def _with_kind(value: Value | None) -> str:
    return "no value" if value is None else f"{_shown(value)} ({value.kind})"


def _with_digest(value: Value) -> str:
    return f"{_shown(value)} ({value.kind}, SHA-1 {value.digest[:8]})"
