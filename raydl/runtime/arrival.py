"""Makes a delivered batch the caller's own, in NumPy or in torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydl import arguments, tree
from raydl.batch import make_batch
from raydl.buffers import BufferPool
from raydl.collate.columns import PerSample, Unscaled, Untouched
from raydl.errors import ArgumentError
from raydl.schema import is_tensor
from raydl.tree import Path, Tree

_IDLE_BUFFERS = 16


class Arrival:
    def __init__(self) -> None:
        self._buffers = BufferPool(_IDLE_BUFFERS)

    def numpy(self, fields: Tree, attributes: dict[str, Any]) -> Any:
        if isinstance(fields, Untouched):
            return fields.value
        return make_batch(tree.map_leaves(fields, lambda _, leaf: self._array(leaf)), attributes)

    def torch(
        self,
        fields: Tree,
        attributes: dict[str, Any],
        device: Any = "cpu",
        dtypes: Any = None,
        pin_memory: bool = False,
    ) -> Any:
        import torch

        if isinstance(fields, Untouched):
            return place_all(fields.value, device, pin_memory)
        on_cpu = torch.device(device).type == "cpu"
        _check_dtypes(dtypes, fields)

        def convert(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, PerSample):
                return [tree.map_leaves(value, convert_item) for value in leaf.values]
            if isinstance(leaf, Unscaled) and not on_cpu:
                tensor = _scale_on_device(convert_item(path, leaf.images), leaf)
            else:
                tensor = convert_item(path, self._array(leaf))
            dtype = _dtype_for(dtypes, path)
            return tensor if dtype is None else tensor.to(dtype)

        def convert_item(_: Path, item: Any) -> Any:
            if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
                item = torch.from_numpy(self._own(item))
            return _place(item, device, pin_memory)

        return make_batch(
            tree.map_leaves(fields, convert), tree.map_leaves(attributes, convert_item)
        )

    def _array(self, leaf: Any) -> Any:
        if isinstance(leaf, Unscaled):
            return leaf.scale(self._buffers)
        if isinstance(leaf, PerSample):
            own = (tree.map_leaves(value, lambda _, v: self._own(v)) for value in leaf.values)
            return np.fromiter(own, object, len(leaf.values))
        return self._own(leaf)

    def _own(self, value: Any) -> Any:
        """Arrays in the object store, and views of a source's data, are read-only."""
        if not isinstance(value, np.ndarray) or value.flags.writeable:
            return value
        own = self._buffers.empty(value.shape, value.dtype)
        np.copyto(own, value)
        return own


def place_all(value: Any, device: Any, pin_memory: bool) -> Any:
    """Move the tensors in a user's own kind of batch. One that can stay is not even rebuilt."""
    if str(device) == "cpu" and not pin_memory:
        return value
    return tree.map_leaves(value, lambda _, leaf: _place(leaf, device, pin_memory))


def _place(value: Any, device: Any, pin_memory: bool) -> Any:
    if not is_tensor(value):
        return value
    import torch

    if pin_memory and value.is_cpu and torch.cuda.is_available():
        value = value.pin_memory()
    return value.to(device, non_blocking=value.is_cpu)


def _scale_on_device(images: Any, leaf: Unscaled) -> Any:
    shape = [-1 if axis == leaf.channel_axis else 1 for axis in range(3)]
    scaled = images.float()
    scaled *= scaled.new_tensor(leaf.levels.gain).view(shape)
    scaled += scaled.new_tensor(leaf.levels.bias).view(shape)
    return scaled


def _dtype_for(dtypes: Any, path: Path) -> Any:
    if not isinstance(dtypes, Mapping):
        return dtypes
    return dtypes.get(tree.dotted(path), dtypes.get(path[0]))


def _check_dtypes(dtypes: Any, fields: Tree) -> None:
    if isinstance(dtypes, Mapping):
        paths = [path for path, _ in tree.leaves(fields)]
        known = {*map(tree.dotted, paths), *(path[0] for path in paths)}
        if unknown := [name for name in dtypes if name not in known]:
            raise ArgumentError(
                f"dtypes names {arguments.listed(unknown)}, but the fields are "
                f"{arguments.listed([tree.dotted(path) for path in paths], 40)}."
            )
