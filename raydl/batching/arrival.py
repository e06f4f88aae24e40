"""Makes a delivered batch the caller's own, in NumPy or in torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydl.batch import make_batch
from raydl.batching.results import DeviceImages, RaggedBatch, Unscaled, Untouched
from raydl.core import arguments, tree
from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.core.columns import Jagged, PerSample
from raydl.core.schema import is_tensor
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError


class Arrival:
    def __init__(self) -> None:
        self._buffers = BufferPool(IDLE_BUFFERS)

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
        if isinstance(fields, Untouched):
            return place_all(fields.value, device, pin_memory)
        if str(device) == "cpu" and dtypes is None and not pin_memory and _is_plain(fields):
            return make_batch(self._plain_tensors(fields), self._plain_tensors(attributes))
        _check_dtypes(dtypes, fields)
        tensors = self.tensors(fields, device, dtypes, pin_memory)
        return make_batch(tensors, self.tensors(attributes, device, None, pin_memory))

    def tensors(
        self, fields: Tree, device: Any = "cpu", dtypes: Any = None, pin_memory: bool = False
    ) -> Tree:
        import torch

        from raydl.batching import upload

        stays = torch.device(device).type == "cpu" and not pin_memory

        def tensor(value: Any, dtype: Any = None) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                if stays:
                    value = torch.from_numpy(self._own(value))
                else:
                    value = upload.place(value, device, pin_memory)
            elif is_tensor(value):
                value = upload.place(value, device, pin_memory)
            return value.to(dtype) if dtype is not None and is_tensor(value) else value

        def convert(path: Path, leaf: Any) -> Any:
            dtype = None if dtypes is None else _dtype_for(dtypes, path)
            if type(leaf) is np.ndarray:
                return tensor(leaf, dtype)
            if isinstance(leaf, PerSample):
                return [tree.map_leaves(row, lambda _, v: tensor(v, dtype)) for row in leaf.values]
            if isinstance(leaf, Jagged):
                return RaggedBatch(tensor(leaf.values, dtype), tensor(leaf.offsets))
            if isinstance(leaf, Unscaled) and torch.device(device).type == "cpu":
                leaf = leaf.scale(self._buffers)
            elif isinstance(leaf, Unscaled | DeviceImages):
                images = tensor(leaf.images)
                leaf = (
                    upload.scale(images, leaf.levels, leaf.channel_axis) if leaf.levels else images
                )
            return tensor(leaf, dtype)

        return tree.map_leaves(fields, convert)

    def _plain_tensors(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The short way, since a small batch of a table costs little besides this."""
        import torch

        return {
            name: torch.from_numpy(self._own(value)) if type(value) is np.ndarray else value
            for name, value in fields.items()
        }

    def _array(self, leaf: Any) -> Any:
        if isinstance(leaf, DeviceImages):
            leaf = leaf.on_host()
        if isinstance(leaf, Unscaled):
            return leaf.scale(self._buffers)
        if isinstance(leaf, Jagged):
            return RaggedBatch(self._own(leaf.values), self._own(leaf.offsets))
        if isinstance(leaf, PerSample):
            own = (tree.map_leaves(value, lambda _, v: self._own(v)) for value in leaf.values)
            return np.fromiter(own, object, len(leaf))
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
    from raydl.batching.upload import place

    return tree.map_leaves(
        value, lambda _, leaf: place(leaf, device, pin_memory) if is_tensor(leaf) else leaf
    )


def _is_plain(fields: Tree) -> bool:
    return type(fields) is dict and all(
        type(value) is np.ndarray and value.dtype.kind in "biufc" for value in fields.values()
    )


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
