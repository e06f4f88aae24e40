"""Wraps the values that need care to cross from another process: errors, and users' results."""

from __future__ import annotations

import io
import pickle
import sys
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from ray import cloudpickle

from raydl.batching.results import Untouched
from raydl.core.schema import is_tensor
from raydl.errors import RaydlError, describe
from raydl.redaction import redact

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Raised:
    """Carries an exception as a result. It is raised in its step's turn, with its own type."""

    error: bytes
    cause: bytes | None
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        cause = _dumps_or_empty(error.__cause__) if error.__cause__ else None
        origin = error.__cause__ or error
        trace = ""
        if not isinstance(origin, RaydlError):  # Whose message says it all.
            trace = redact("".join(traceback.format_exception(origin)))
        return cls(_dumps_or_empty(error), cause, describe(error), trace)

    def rebuild(self) -> BaseException:
        error = _loads_or_none(self.error) or RaydlError(self.summary)
        error.__cause__ = _loads_or_none(self.cause)
        if self.trace:
            _show_with(error, f"\nIn raydl's actor:\n{self.trace}")
        return error


def _show_with(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:  # There are no notes yet, but a traceback shows every cause.
        (error.__cause__ or error).__cause__ = Exception(note)


class PickledResult(Untouched):
    """Carries a user's own result, with its arrays and tensors apart so that they travel fast."""

    def __init__(self, result: Untouched) -> None:
        buffers: list[pickle.PickleBuffer] = []
        file = io.BytesIO()
        _TensorPickler(file, protocol=5, buffer_callback=buffers.append).dump(result.value)
        self._outline = file.getvalue()
        self._buffers = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        self.nbytes = len(self._outline) + sum(map(len, self._buffers))

    @property
    def value(self) -> Any:
        # Copies, because the object store's memory is read-only.
        return pickle.loads(self._outline, buffers=[each.copy().data for each in self._buffers])


class _TensorPickler(cloudpickle.CloudPickler):
    """Pickles a plain tensor as an array, whose memory can lie outside the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value).__name__ == "Tensor" and not vars(value):
            try:
                return _tensor, (value.numpy(),)
            except (TypeError, RuntimeError):  # No NumPy dtype, not on the CPU, or has a gradient.
                pass
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> torch.Tensor:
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
