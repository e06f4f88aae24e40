"""A reply on its way through a channel."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.batching.results import ImageBatch, Untouched
from raydl.core import tree
from raydl.core.columns import Columns
from raydl.core.tree import Tree
from raydl.runtime.reader import Reply
from raydl.runtime.transport.channel import Channel, Handle, Lease, Sender
from raydl.runtime.transport.pickling import Packed, Raised


class _Gap:
    """Stands where an array was taken out."""


class Sent(NamedTuple):
    reply: Reply
    handles: list[Handle]
    error: Raised | None


def send(reply: Reply, sender: Sender, lease: Lease) -> Sent:
    arrays = []

    def take_out(_: tree.Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            arrays.append(leaf.pixels)
            return replace(leaf, pixels=np.empty(0))
        if isinstance(leaf, np.ndarray):
            arrays.append(leaf)
            return _Gap
        return Packed(leaf) if isinstance(leaf, Untouched) else leaf

    parts = [Columns(tree.map_leaves(part.fields, take_out), len(part)) for part in reply.parts]
    error = None if reply.error is None else Raised.of(reply.error)
    return Sent(replace(reply, parts=parts, error=None), sender.send(lease, arrays), error)


def receive(sent: Sent, channel: Channel, lease: Lease) -> Reply:
    arrays = iter(channel.receive(lease, sent.handles))

    def put_back(_: tree.Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            return replace(leaf, pixels=next(arrays))
        return next(arrays) if leaf is _Gap else leaf

    parts = [Columns(tree.map_leaves(p.fields, put_back), len(p)) for p in sent.reply.parts]
    return replace(sent.reply, parts=parts, error=sent.error.rebuild() if sent.error else None)
