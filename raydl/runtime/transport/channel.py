"""One channel carries a reader's arrays to its consumer. This back end leaves them in the reply.

For each call, the consumer's `Channel` gives a lease, which travels with the request. The reader's
`Sender` puts what it can into the leased memory, and returns handles in the arrays' place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

    from raydl.core.buffers import BufferPool

    Array = np.ndarray | torch.Tensor

Lease = Any  # Each back end has its own kind. With `None`, everything stays in the reply.
Handle = object


class Sender:
    buffers: BufferPool | None = None  # Where to collate, so that sending needs no copy.

    def begin(self, lease: Lease) -> None:
        """Before the reader starts on a call."""

    def send(self, lease: Lease, arrays: Sequence[Array]) -> list[Handle]:
        return [each if isinstance(each, np.ndarray) else each.cpu().numpy() for each in arrays]


class Channel:
    name = "reply"  # Which travels through Ray's object store, or through a socket.
    fallback: str | None = None  # Why some arrays have stayed in the reply instead.

    def lease(self) -> Lease:
        return None

    def receive(self, lease: Lease, handles: Sequence[Any]) -> list[Array]:
        """Raises `OSError` if the reader has died, or if its memory is out of reach."""
        return list(handles)

    def recall(self) -> None:
        """The calls under way will never be received."""

    def close(self, reader_pid: int | None) -> object:
        """The reader has been told to end."""
        return None
