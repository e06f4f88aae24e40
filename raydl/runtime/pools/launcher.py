"""The interface between a pool and whatever starts its processes: Ray, or this process itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, Generic, ParamSpec, TypeVar

from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.spec import ReaderConfig

if TYPE_CHECKING:
    from raydl.runtime.pools.shell import ReaderShell

P = ParamSpec("P")
T = TypeVar("T")


class ProcessDied(Exception):
    """The process ended before it answered."""

    def __init__(self, reason: str, could_not_start: bool = False) -> None:
        super().__init__(reason)
        self.could_not_start = could_not_start


class Ticket(ABC, Generic[T]):
    """Stands for the result of a call to a process."""

    @abstractmethod
    def wait(self, seconds: float) -> bool:
        """Returns whether the call has ended within that time, by a result or by a death."""

    @abstractmethod
    def result(self) -> T:
        """Returns the result of a call that has ended, or raises `ProcessDied`."""


class Process(ABC):
    """Holds a `ReaderShell`, and runs the calls to it in order."""

    @abstractmethod
    def ask(
        self, method: Callable[Concatenate[ReaderShell, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Ticket[T]:
        """Calls a method of the shell. It does not wait, and does not fail if the process has."""

    @abstractmethod
    def kill(self) -> None: ...


class Launcher(ABC):
    """Starts the processes of one pool. All get the pipeline as it was when the pool began."""

    transport: str  # What carries the arrays that no channel takes.

    @abstractmethod
    def room(self) -> int:
        """Returns the shard's cores, or its places for spread readers."""

    @abstractmethod
    def start(self, config: ReaderConfig) -> Process: ...

    @abstractmethod
    def marker(self, reader: int, start: int) -> Marker:
        """Returns a marker whose reports outlive the reader that it is sent to."""

    @abstractmethod
    def last_report(self, reader: int, dead: Process) -> Report | None:
        """Returns the last report of the `dead` process, which was that reader."""

    def keep_a_spare(self) -> None:
        """Prepares a process for the next reader: a dead one's successor, or another loader's."""

    def end_search(self) -> None:
        """Frees whatever collected the reports, since no reader is being watched."""

    def explain_start(self, reader: int) -> str:
        """Completes "Waiting for ..." for a reader that has not started."""
        return f"reader {reader} to start on this node, which may be overloaded."

    def rest(self) -> None:
        """Ends all processes that are no readers, since the readers have ended."""
        self.end_search()

    def close(self) -> None:
        self.rest()
