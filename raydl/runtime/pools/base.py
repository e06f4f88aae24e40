"""The interface of a shard's readers, as its prefetcher sees them, and the simplest such pool."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.order.base import Request
from raydl.runtime import cores
from raydl.runtime.crash_search import Report
from raydl.runtime.reader import Reader, Reply
from raydl.runtime.spec import ReaderConfig, ShardSpec

FROM_A_REPLICA = "from a replica on this node"  # The `transport` of a shard that needs no readers.

Describe = Callable[[], str]  # Says what is being waited for. It is called only after a long wait.


@dataclass
class Call:
    """A request that has been sent to a reader."""

    reader: int
    request: Request


class CallLost(Exception):
    """A call must be made again.

    `dead` has the readers that have died, which are replaced already, with the last report of
    each that was being watched.
    """

    def __init__(self, reason: str, dead: dict[int, Report | None] | None = None) -> None:
        super().__init__(reason)
        self.dead = dead or {}


class Pool(ABC):
    """Numbered readers, each of which answers its calls in order."""

    config: ReaderConfig
    count = 1
    works_ahead = False  # Whether a reader works on a call before `receive` asks for it.
    most_ahead = sys.maxsize  # Calls to one reader that may be under way.
    transport: str | None = None  # The name of the channel's back end.
    fallback: str | None = None  # Why a slower way is taken than the one that was meant.

    def __init__(self) -> None:
        self.cuts: list[int] = []  # Between the readers' rows, if they divide each step.
        self.watched: dict[int, int] = {}  # As in `CrashSearch`.

    @abstractmethod
    def send(self, reader: int, request: Request) -> Call: ...

    @abstractmethod
    def receive(self, call: Call, describe: Describe) -> Reply:
        """Waits for the reply, or raises `CallLost`."""

    def has_reply(self, call: Call) -> bool:
        """Returns whether `receive` would neither wait nor find a dead reader."""
        return False

    def forget_calls(self) -> None:
        """Notes that the calls under way will never be received."""

    def stop_readers(self) -> None:
        """Ends the readers' processes and their calls. The next `send` starts them again."""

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

    def receive(self, call: Call, describe: Describe) -> Reply:
        return self._reader.read(call.request)

    def close(self) -> None:
        self._reader.close()
