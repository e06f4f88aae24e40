"""Takes the arrays out of a reply so that a channel can carry them, and puts them back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raydl.batching.results import ImageBatch, Untouched
from raydl.core import tree
from raydl.core.buffers import SMALLEST_POOLED
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.tree import Tree
from raydl.order.step_rows import StepRows
from raydl.runtime.reader import Reply
from raydl.runtime.transport.channel import Channel, Handle, Lease, Sender
from raydl.runtime.transport.pickling import PickledResult, Raised

_Change = Callable[[tree.Path, Tree], Tree]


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
    """A reply whose arrays and error have been taken out."""

    reply: Reply
    handles: list[Handle]
    error: Raised | None


def send(reply: Reply, sender: Sender, lease: Lease) -> TravellingReply:
    """Runs in the reader."""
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
        if isinstance(leaf, Untouched):
            return PickledResult(leaf)
        return leaf

    parts = _map_parts(reply.parts, take_out)
    rows = _map_rows(reply.rows, take_out)
    error = None if reply.error is None else Raised.of(reply.error)
    rest = replace(reply, rows=rows, parts=parts, error=None)
    return TravellingReply(rest, sender.send(lease, arrays), error)


def receive(sent: TravellingReply, channel: Channel, lease: Lease) -> Reply:
    """Runs in the consumer. It meets the arrays' places in the same order as `send` did."""
    arrays = iter(channel.receive(lease, sent.handles))

    def put_back(_: tree.Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            return replace(leaf, pixels=next(arrays))
        if isinstance(leaf, _Vectors):
            values = next(arrays)
            return PerSample([values[start:stop] for start, stop in pairwise(leaf.offsets)])
        if isinstance(leaf, _Arrays):
            return PerSample([next(arrays) for _ in range(leaf.count)])
        if leaf is _Gap:
            return next(arrays)
        return leaf

    parts = _map_parts(sent.reply.parts, put_back)
    rows = _map_rows(sent.reply.rows, put_back)
    error = None if sent.error is None else sent.error.rebuild()
    return replace(sent.reply, rows=rows, parts=parts, error=error)


def _are_large_arrays(leaf: Tree) -> bool:
    if not isinstance(leaf, PerSample) or set(map(type, leaf.values)) != {np.ndarray}:
        return False
    return sum(array.nbytes for array in leaf.values) >= SMALLEST_POOLED * len(leaf.values)


def _map_parts(parts: list[Columns], change: _Change) -> list[Columns]:
    return [Columns(tree.map_leaves(part.fields, change), len(part)) for part in parts]


def _map_rows(rows: StepRows | None, change: _Change) -> StepRows | None:
    if rows is None:
        return None
    return rows.with_arrays(partial(change, ()))
