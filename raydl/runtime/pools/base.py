"""A shard's readers, as its prefetcher sees them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core import tree
from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.order.base import Request
from raydl.runtime import cores
from raydl.runtime.crash_search import Report
from raydl.runtime.reader import Reader, Reply
from raydl.runtime.spec import ReaderConfig, ShardSpec


@dataclass
class Call:
    reader: int
    request: Request


class CallLost(Exception):
    """A call must be made again. The `dead` readers have been replaced already."""

    def __init__(self, reason: str, dead: dict[int, Report | None] | None = None) -> None:
        super().__init__(reason)
        self.dead = dead or {}  # With the last report of each that was being watched.


class Pool(ABC):
    config: ReaderConfig
    count = 1
    works_ahead = False
    most_ahead = sys.maxsize  # Calls to one reader that may be under way.
    transport: str | None = None  # The name of the channel's back end.
    fallback: str | None = None  # Why a slower way is taken than the one that was meant.

    def __init__(self) -> None:
        self.cuts: list[int] = []  # Between the readers' rows, where they divide each step.
        self.watched: dict[int, int] = {}  # As in `CrashSearch`.

    @abstractmethod
    def send(self, reader: int, request: Request) -> Call: ...

    @abstractmethod
    def receive(self, call: Any, awaited: Callable[[], str]) -> Reply: ...

    def has_reply(self, call: Any) -> bool:
        """Whether `receive` would neither wait nor find a dead reader."""
        return False

    def forget_calls(self) -> None:
        """The calls under way will never be received."""

    @abstractmethod
    def close(self) -> None: ...


class LocalPool(Pool):
    """One reader in this process. It reads only when asked, so a debugger sees a plain stack."""

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__()
        threads = spec.readers.threads or cores.share_here(spec.shards_on_node)
        self.config = spec.reader_config(threads, "whole")
        self._reader = Reader(spec.pipeline, self.config, BufferPool(IDLE_BUFFERS))
        if spec.gpu:
            self._reader.renderer.check()

    def send(self, reader: int, request: Request) -> Call:
        return Call(reader, request)

    def receive(self, call: Call, awaited: Callable[[], str]) -> Reply:
        reply = self._reader.read(call.request)
        if not reply.is_cut and reply.rows and len(reply.rows.steps) > 1:
            # Each batch then gets a copy, and so does not keep all of these steps in memory.
            for _, leaf in tree.leaves([part.fields for part in reply.parts]):
                if isinstance(leaf, np.ndarray):
                    leaf.flags.writeable = False
        return reply

    def close(self) -> None:
        self._reader.close()
