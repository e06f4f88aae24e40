"""Results that need care to cross from an actor to its consumer."""

import io
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ray import cloudpickle

from raydl.batching.results import DeviceImages, Unscaled, Untouched
from raydl.core import tree
from raydl.core.schema import is_tensor
from raydl.errors import RaydlError, describe
from raydl.runtime.reader import Result


@dataclass(frozen=True)
class Raised:
    """An exception as a result. It is raised when its step's turn comes, with its own type."""

    error: bytes
    cause: bytes | None
    summary: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        cause = _dumps_or_empty(error.__cause__) if error.__cause__ else None
        origin = error.__cause__ or error
        own = isinstance(origin, RaydlError)  # Its message says it all.
        trace = "" if own else "".join(traceback.format_exception(origin))
        return cls(_dumps_or_empty(error), cause, describe(error), trace)

    def rebuild(self) -> BaseException:
        error = _loads_or_none(self.error) or RaydlError(self.summary)
        error.__cause__ = _loads_or_none(self.cause)
        if self.trace:
            error.add_note(f"\nIn raydl's actor:\n{self.trace}")
        return error


@dataclass(frozen=True)
class Packed:
    """A collate function's result, with its arrays and tensors apart so that they travel fast."""

    outline: bytes
    buffers: list[np.ndarray]

    @classmethod
    def of(cls, result: Untouched) -> "Packed":
        buffers: list[pickle.PickleBuffer] = []
        file = io.BytesIO()
        _TensorPickler(file, protocol=5, buffer_callback=buffers.append).dump(result)
        return cls(file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])

    def rebuild(self) -> Untouched:
        # Copies, because the object store's memory is read-only.
        result = pickle.loads(self.outline, buffers=[buffer.copy().data for buffer in self.buffers])
        return Untouched(result.value, len(self.outline) + sum(map(len, self.buffers)))


def pack(result: Result) -> Result:
    is_untouched = isinstance(result.fields, Untouched)
    return result._replace(fields=Packed.of(result.fields)) if is_untouched else result


def unpack(result: Any) -> Result | BaseException:
    if isinstance(result, Raised):
        return result.rebuild()
    return (
        result._replace(fields=result.fields.rebuild())
        if isinstance(result.fields, Packed)
        else result
    )


def device_tensors(results: list[Any]) -> list[Any]:
    """The GPU tensors in a reply's results, or whatever travels in their place."""
    leaves = (leaf for r in results if isinstance(r, Result) for _, leaf in tree.leaves(r.fields))
    return [leaf.images for leaf in leaves if isinstance(leaf, DeviceImages)]


def with_device_tensors(results: list[Any], tensors: list[Any]) -> list[Any]:
    remaining = iter(tensors)
    return _with_leaves(
        results,
        lambda leaf: (
            replace(leaf, images=next(remaining)) if isinstance(leaf, DeviceImages) else leaf
        ),
    )


def with_arrays(results: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    return _with_leaves(
        results,
        lambda leaf: (
            replace(leaf, images=change(leaf.images))
            if isinstance(leaf, Unscaled)
            else change(leaf)
        ),
    )


def _with_leaves(results: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [
        result._replace(fields=tree.map_leaves(result.fields, lambda _, leaf: change(leaf)))
        if isinstance(result, Result) and tree.is_branch(result.fields)
        else result
        for result in results
    ]


class _TensorPickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value).__name__ == "Tensor" and not vars(value):
            try:
                return _tensor, (value.numpy(),)
            except (TypeError, RuntimeError):  # No NumPy dtype, not on the CPU, or has a gradient.
                pass
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def _dumps_or_empty(error: BaseException) -> bytes:
    try:
        return cloudpickle.dumps(error)
    except Exception:
        return b""


def _loads_or_none(pickled: bytes | None) -> BaseException | None:
    try:
        return pickle.loads(pickled) if pickled else None
    except Exception:  # Many exception classes cannot be rebuilt from their args.
        return None
