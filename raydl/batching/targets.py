"""Makes collated columns the caller's own batch, in NumPy or in torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.batch import Attributes, make_batch
from raydl.batching.results import ImageBatch, RaggedBatch, Untouched
from raydl.core import arguments, tree
from raydl.core.buffers import SMALLEST_POOLED, BufferPool
from raydl.core.columns import Jagged, PerSample
from raydl.core.schema import is_tensor
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from raydl.batching.upload import Upload

    Dtypes = torch.dtype | Mapping[str, torch.dtype] | None


class Converted(NamedTuple):
    value: Any
    upload: Upload | None = None

    def hand_over(self) -> Any:
        """In the thread that will use the value."""
        if self.upload:
            self.upload.hand_over()
        return self.value


@dataclass(frozen=True)
class ToNumpy:
    device = "cpu"
    uploads = False

    def in_this_thread(self) -> ToNumpy:
        return self

    def to_batch(self, fields: Tree, attributes: Attributes, pool: BufferPool) -> Converted:
        def convert(_: Path, leaf: Tree) -> object:
            if isinstance(leaf, Untouched):
                return leaf.value
            if isinstance(leaf, ImageBatch):
                leaf = leaf.finish_on_host(pool)
            if isinstance(leaf, Jagged):
                return RaggedBatch(_own(leaf.values, pool), _own(leaf.offsets, pool))
            if isinstance(leaf, PerSample):
                own = (tree.map_leaves(row, lambda _, v: _own(v, pool)) for row in leaf.values)
                return np.fromiter(own, object, len(leaf))
            return _own(leaf, pool)

        arrays = tree.map_leaves(fields, convert)
        return Converted(
            arrays if isinstance(fields, Untouched) else make_batch(arrays, attributes)
        )


@dataclass(frozen=True)
class ToTorch:
    device: str = "cpu"
    dtypes: Dtypes = None
    pin_memory: bool = False
    pin_for: str | None = None  # The GPU that `in_this_thread` has found.

    @property
    def uploads(self) -> bool:
        return self.device != "cpu" or self.pin_for is not None

    def in_this_thread(self) -> ToTorch:
        """The same for any other thread, each of which has a current GPU of its own."""
        if self.device == "cpu" and not self.pin_memory:
            return self
        import torch

        device = torch.device(self.device)
        if device.type != "cuda" and not (self.pin_memory and torch.cuda.is_available()):
            return self
        number = device.index if device.type == "cuda" else None
        gpu = f"cuda:{torch.cuda.current_device() if number is None else number}"
        return replace(self, device=gpu if device.type == "cuda" else self.device, pin_for=gpu)

    def to_batch(self, fields: Tree, attributes: Attributes, pool: BufferPool) -> Converted:
        if isinstance(fields, Untouched):
            return self.to_tensors(fields, pool)
        if self.dtypes is not None:
            _check_dtypes(self.dtypes, fields)
        return self._convert(pool, lambda own: own.batch(fields, attributes, self.dtypes))

    def to_tensors(self, fields: Tree, pool: BufferPool) -> Converted:
        return self._convert(pool, lambda own: own.of(fields, self.dtypes))

    def _convert(self, pool: BufferPool, work: Callable[[_Tensors], object]) -> Converted:
        if not self.uploads:
            return Converted(work(_Tensors(pool, None)))
        import torch

        from raydl.batching.upload import Upload

        pin_for = torch.device(self.pin_for) if self.pin_for else None
        with Upload(torch.device(self.device), pin_for) as upload:
            return Converted(work(_Tensors(pool, upload, self.device != "cpu")), upload)


Target = ToNumpy | ToTorch


@dataclass(slots=True)
class _Tensors:
    pool: BufferPool
    upload: Upload | None  # Without one, they stay in ordinary host memory.
    leave_the_host: bool = False

    def of(self, fields: Tree, dtypes: Dtypes) -> Tree:
        def convert(path: Path, leaf: Tree) -> object:
            return self.leaf(leaf, None if dtypes is None else _dtype_for(dtypes, path))

        return tree.map_leaves(fields, convert)

    def batch(self, fields: Tree, attributes: Attributes, dtypes: Dtypes) -> object:
        batch = make_batch(self.of(fields, dtypes), attributes)
        own = vars(batch)  # A namedtuple's fields may hide these.
        for name in ("valid", "first", "indices"):
            own[name] = self.leaf(own[name])
        return batch

    def leaf(self, leaf: Tree, dtype: torch.dtype | None = None) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = self.upload.place(leaf) if self.upload else _from_numpy()(_own(leaf, self.pool))
        elif is_tensor(leaf):
            leaf = self._placed(leaf)
        elif isinstance(leaf, ImageBatch):
            return self.leaf(self._images(leaf), dtype)
        elif isinstance(leaf, PerSample):
            return [tree.map_leaves(row, lambda _, v: self.leaf(v, dtype)) for row in leaf.values]
        elif isinstance(leaf, Jagged):
            return RaggedBatch(self.leaf(leaf.values, dtype), self.leaf(leaf.offsets))
        else:
            return self._moved(leaf.value) if isinstance(leaf, Untouched) else leaf
        return leaf if dtype is None else self._placed(leaf.to(dtype))

    def _placed(self, value: Any) -> torch.Tensor:
        return self.upload.place(value) if self.upload else value.cpu()

    def _images(self, images: ImageBatch) -> np.ndarray | torch.Tensor:
        """They leave the host as uint8, a quarter of their final size."""
        if not self.leave_the_host:
            return images.finish_on_host(self.pool)
        return images.finish_on_device(self._placed(images.pixels))

    def _moved(self, value: object) -> object:
        """A user's own kind of batch. One that can stay is not even rebuilt."""
        if not self.upload:
            return value
        return tree.map_leaves(value, lambda _, v: self._placed(v) if is_tensor(v) else v)


@cache
def _from_numpy() -> Callable[[np.ndarray], torch.Tensor]:
    import torch

    return torch.from_numpy


def _own(value: object, pool: BufferPool) -> Any:
    """Arrays in the object store, and views of a source's data, are read-only."""
    if not isinstance(value, np.ndarray) or value.flags.writeable:
        return value
    if value.nbytes < SMALLEST_POOLED:
        return value.copy()
    own = pool.empty(value.shape, value.dtype)
    own[...] = value
    return own


def _dtype_for(dtypes: Dtypes, path: Path) -> torch.dtype | None:
    if not isinstance(dtypes, Mapping):
        return dtypes
    return dtypes.get(tree.dotted(path), dtypes.get(path[0]))  # type: ignore[arg-type]


def _check_dtypes(dtypes: Dtypes, fields: Tree) -> None:
    if isinstance(dtypes, Mapping):
        paths = [path for path, _ in tree.leaves(fields)]
        known = {*map(tree.dotted, paths), *(path[0] for path in paths)}
        if unknown := [name for name in dtypes if name not in known]:
            raise ArgumentError(
                f"dtypes names {arguments.listed(unknown)}, but the fields are "
                f"{arguments.listed([tree.dotted(path) for path in paths], 40)}."
            )
