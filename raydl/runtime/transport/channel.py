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
    """The reader's end of a channel."""

    buffers: BufferPool | None = None  # Where to collate, so that sending needs no copy.

    def begin(self, lease: Lease) -> None:
        """Prepares for a call, before the reader starts on it."""

    def send(self, lease: Lease, arrays: Sequence[Array]) -> list[Handle]:
        """Returns what travels in each array's place."""
        return [each if isinstance(each, np.ndarray) else each.cpu().numpy() for each in arrays]


class Channel:
    """The consumer's end of a channel."""

    name = "reply"  # Which travels through Ray's object store, or through a socket.
    fallback: str | None = None  # Why some arrays have stayed in the reply instead.

    def lease(self) -> Lease:
        return None

    def receive(self, lease: Lease, handles: Sequence[Any]) -> list[Array]:
        """Returns the arrays. Raises `OSError` if the reader is dead or its memory out of reach."""
        return list(handles)

    def recall(self) -> None:
        """Notes that the calls under way will never be received."""

    def close(self, reader_pid: int | None) -> object:
        """Frees the channel's memory. The reader has been told to end, but may still run."""
        return None
