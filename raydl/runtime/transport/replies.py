"""A reply on its way through a channel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raydl.batching.results import ImageBatch, Untouched
from raydl.core import tree
from raydl.core.buffers import SMALLEST_POOLED
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.tree import Tree
from raydl.order.step_rows import StepRows
from raydl.runtime.reader import Reply
from raydl.runtime.transport.channel import Channel, Handle, Lease, Sender
from raydl.runtime.transport.pickling import Packed, Raised


class _Gap:
    """Stands where an array was taken out."""


@dataclass(frozen=True)
class _Vectors:
    """Stands where an array for each row was taken out. Pickling each would be slow."""

    offsets: list[int]


@dataclass(frozen=True)
class _Arrays:
    """Stands where large arrays of several shapes were taken out, such as each sample's masks."""

    count: int


class TravellingReply(NamedTuple):
    reply: Reply
    handles: list[Handle]
    error: Raised | None


def send(reply: Reply, sender: Sender, lease: Lease) -> TravellingReply:
    arrays = []

    def take_out(_: tree.Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            arrays.append(leaf.pixels)
            return replace(leaf, pixels=np.empty(0))
        if isinstance(leaf, np.ndarray):
            arrays.append(leaf)
            return _Gap
        if vectors := Jagged.of_vectors(leaf):
            arrays.append(vectors.values)
            return _Vectors(vectors.offsets.tolist())
        if _are_large_arrays(leaf):
            arrays.extend(leaf.values)
            return _Arrays(len(leaf))
        return Packed(leaf) if isinstance(leaf, Untouched) else leaf

    parts = [Columns(tree.map_leaves(part.fields, take_out), len(part)) for part in reply.parts]
    error = None if reply.error is None else Raised.of(reply.error)
    rest = replace(reply, rows=_map_arrays(reply.rows, take_out), parts=parts, error=None)
    return TravellingReply(rest, sender.send(lease, arrays), error)


def receive(sent: TravellingReply, channel: Channel, lease: Lease) -> Reply:
    arrays = iter(channel.receive(lease, sent.handles))

    def put_back(_: tree.Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            return replace(leaf, pixels=next(arrays))
        if isinstance(leaf, _Vectors):
            values = next(arrays)
            return PerSample([values[start:stop] for start, stop in pairwise(leaf.offsets)])
        if isinstance(leaf, _Arrays):
            return PerSample([next(arrays) for _ in range(leaf.count)])
        return next(arrays) if leaf is _Gap else leaf

    parts = [Columns(tree.map_leaves(p.fields, put_back), len(p)) for p in sent.reply.parts]
    rows = _map_arrays(sent.reply.rows, put_back)
    return replace(
        sent.reply, rows=rows, parts=parts, error=sent.error.rebuild() if sent.error else None
    )


def _are_large_arrays(leaf: Tree) -> bool:
    values = leaf.values if isinstance(leaf, PerSample) else ()
    if set(map(type, values)) != {np.ndarray}:
        return False
    return sum(each.nbytes for each in values) >= SMALLEST_POOLED * len(values)


def _map_arrays(rows: StepRows | None, change: Callable[[tree.Path, Tree], Any]) -> StepRows | None:
    return rows and rows.with_arrays(partial(change, ()))
