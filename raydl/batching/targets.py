"""A target turns collated columns into the caller's own batch, in NumPy or in torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.batch import Attributes, as_micro_batch, make_batch
from raydl.batching.micro_batches import MicroBatches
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
    """A batch whose tensors may still be on their way to a GPU."""

    value: Any
    upload: Upload | None = None

    def hand_over(self) -> Any:
        """Returns the value. The thread that will use it must call this."""
        if self.upload:
            self.upload.hand_over()
        return self.value


@dataclass(frozen=True)
class ToNumpy:
    """Delivers writable arrays. Values that do not stack come in arrays of objects."""

    device = "cpu"
    uploads = False

    def in_this_thread(self) -> ToNumpy:
        return self

    def plain_conversion(self) -> Callable[[np.ndarray], object] | None:
        """Returns all that is done to a numeric array of the caller's own, if that is little."""
        return np.asarray

    def to_batch(self, fields: Tree, attributes: Attributes, pool: BufferPool) -> Converted:
        if isinstance(fields, Untouched):
            return Converted(fields.value)
        if isinstance(fields, MicroBatches):
            parts = fields.with_attributes(attributes)
            return Converted([self._micro_batch(*part, pool) for part in parts])

        def convert(_: Path, leaf: object) -> object:
            if isinstance(leaf, Untouched):
                return leaf.value
            if isinstance(leaf, ImageBatch):
                leaf = leaf.finish_on_host(pool)
            if isinstance(leaf, Jagged):
                return RaggedBatch(_own(leaf.values, pool), _own(leaf.offsets, pool))
            if isinstance(leaf, PerSample):
                rows = (tree.map_leaves(row, writable) for row in leaf.values)
                return np.fromiter(rows, object, len(leaf))
            return writable(_, leaf)

        def writable(_: Path, value: object) -> object:
            return _own(value, pool) if isinstance(value, np.ndarray) else value

        return Converted(make_batch(tree.map_leaves(fields, convert), attributes))

    def _micro_batch(self, fields: Tree, attributes: Attributes, pool: BufferPool) -> object:
        if isinstance(fields, Untouched):
            return as_micro_batch(fields.value, attributes)
        return self.to_batch(fields, attributes, pool).value


@dataclass(frozen=True)
class ToTorch:
    """Delivers tensors on a device. Values that do not stack come in lists."""

    device: str = "cpu"
    dtypes: Dtypes = None
    pin_memory: bool = False
    pin_for: str | None = None  # The GPU that `in_this_thread` has found.

    @property
    def uploads(self) -> bool:
        return self.device != "cpu" or self.pin_for is not None

    def plain_conversion(self) -> Callable[[np.ndarray], object] | None:
        if self.uploads or self.dtypes is not None:
            return None
        return _from_numpy()

    def in_this_thread(self) -> ToTorch:
        """Returns a target that names this thread's current GPU, so that any thread can use it."""
        if self.device == "cpu" and not self.pin_memory:
            return self
        import torch

        device = torch.device(self.device)
        if device.type == "cuda":
            number = torch.cuda.current_device() if device.index is None else device.index
            return replace(self, device=f"cuda:{number}", pin_for=f"cuda:{number}")
        if self.pin_memory and torch.cuda.is_available():
            return replace(self, pin_for=f"cuda:{torch.cuda.current_device()}")
        return self

    def to_batch(self, fields: Tree, attributes: Attributes, pool: BufferPool) -> Converted:
        if isinstance(fields, Untouched):
            return self.to_tensors(fields, pool)
        if isinstance(fields, MicroBatches):
            return self._convert(pool, lambda maker: maker.batches(fields, attributes, self.dtypes))
        return self._convert(pool, lambda maker: maker.batch(fields, attributes, self.dtypes))

    def to_micro_batch(self, result: Untouched, own: Attributes, pool: BufferPool) -> Converted:
        """Converts what a function has made of one micro-batch."""
        return self._convert(pool, lambda maker: maker.batch(result, own, self.dtypes))

    def to_tensors(self, fields: Tree, pool: BufferPool) -> Converted:
        """Converts a tree that is to have no attributes."""
        return self._convert(pool, lambda maker: maker.tensors(fields, self.dtypes))

    def _convert(self, pool: BufferPool, work: Callable[[_TensorMaker], object]) -> Converted:
        if not self.uploads:
            return Converted(work(_TensorMaker(pool, upload=None)))
        import torch

        from raydl.batching.upload import Upload

        pin_for = torch.device(self.pin_for) if self.pin_for else None
        with Upload(torch.device(self.device), pin_for) as upload:
            maker = _TensorMaker(pool, upload, leaves_the_host=self.device != "cpu")
            return Converted(work(maker), upload)


Target = ToNumpy | ToTorch


@dataclass(slots=True)
class _TensorMaker:
    """Makes the tensors of one batch."""

    pool: BufferPool
    upload: Upload | None  # Without one, they stay in ordinary host memory.
    leaves_the_host: bool = False

    def batch(self, fields: Tree, attributes: Attributes, dtypes: Dtypes) -> object:
        converted: dict[str, Any] = dict(attributes)
        for name in ("valid", "first", "indices"):
            converted[name] = self._convert(converted[name])
        if isinstance(fields, Untouched):  # Only a micro-batch's comes here.
            return as_micro_batch(self.tensors(fields, dtypes), converted)
        if isinstance(dtypes, Mapping):
            _require_fields(dtypes, fields)
        return make_batch(self.tensors(fields, dtypes), converted)

    def batches(self, step: MicroBatches, attributes: Attributes, dtypes: Dtypes) -> list[object]:
        return [self.batch(*part, dtypes) for part in step.with_attributes(attributes)]

    def tensors(self, fields: Tree, dtypes: Dtypes) -> Tree:
        if dtypes is None:
            return tree.map_leaves(fields, lambda _, leaf: self._convert(leaf))
        return tree.map_leaves(fields, lambda at, leaf: self._convert(leaf, _dtype_at(at, dtypes)))

    def _convert(self, leaf: Any, dtype: torch.dtype | None = None) -> object:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            if self.upload:
                tensor = self.upload.place(leaf)
            else:
                tensor = _from_numpy()(_own(leaf, self.pool))
        elif is_tensor(leaf):
            tensor = self._placed(leaf)
        else:
            return self._convert_other(leaf, dtype)
        if dtype is None:
            return tensor
        return self._placed(tensor.to(dtype))

    def _convert_other(self, leaf: object, dtype: torch.dtype | None) -> object:
        if isinstance(leaf, ImageBatch):
            return self._convert(self._finished(leaf), dtype)
        if isinstance(leaf, PerSample):
            if leaf.is_plain:
                return list(leaf.values)

            def convert(_: Path, value: object) -> object:
                return self._convert(value, dtype)

            return [tree.map_leaves(row, convert) for row in leaf.values]
        if isinstance(leaf, Jagged):
            return RaggedBatch(self._convert(leaf.values, dtype), self._convert(leaf.offsets))
        if isinstance(leaf, Untouched):
            return self._moved(leaf.value)
        return leaf

    def _placed(self, value: Any) -> torch.Tensor:
        return self.upload.place(value) if self.upload else value.cpu()

    def _finished(self, images: ImageBatch) -> np.ndarray | torch.Tensor:
        """Images leave the host as uint8, at a quarter of their final size."""
        if self.leaves_the_host:
            return images.finish_on_device(self._placed(images.pixels))
        return images.finish_on_host(self.pool)

    def _moved(self, batch: object) -> object:
        """Moves the tensors in a user's own kind of batch. One that can stay is not rebuilt."""
        if not self.upload:
            return batch

        def move(_: Path, value: object) -> object:
            return self._placed(value) if is_tensor(value) else value

        return tree.map_leaves(batch, move)


@cache
def _from_numpy() -> Callable[[np.ndarray], torch.Tensor]:
    """Imports torch once, and not for each array."""
    import torch

    return torch.from_numpy


def _own(array: np.ndarray, pool: BufferPool) -> np.ndarray:
    """Returns an array that the caller may keep and change.

    Those in the object store and a source's data are read-only. A small view is copied too, or
    keeping a batch's labels would keep all that has travelled with them.
    """
    if array.nbytes < SMALLEST_POOLED:
        is_own = array.base is None and array.flags.writeable
        return array if is_own else array.copy()
    return array if array.flags.writeable else pool.copy(array, array.dtype)


def _dtype_at(path: Path, dtypes: torch.dtype | Mapping[Any, torch.dtype]) -> torch.dtype | None:
    """A mapping names a field by its dotted path, or by the first part of that."""
    if not isinstance(dtypes, Mapping):
        return dtypes
    return dtypes.get(tree.dotted(path), dtypes.get(path[0]))


def _require_fields(names: Iterable[str], fields: Tree) -> None:
    paths = [path for path, _ in tree.leaves(fields)]
    dotted_paths = list(map(tree.dotted, paths))
    known = {*dotted_paths, *(path[0] for path in paths)}
    if unknown := [name for name in names if name not in known]:
        raise ArgumentError(
            f"dtypes names {arguments.listed(unknown)}, but the fields are "
            f"{arguments.listed(dotted_paths, 40)}."
        )
