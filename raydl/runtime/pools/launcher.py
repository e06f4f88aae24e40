"""What a pool needs of whoever starts its processes, be that Ray or this process itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.spec import ReaderConfig

Ticket = Any  # Stands for the result of a call. Each kind of process has its own kind.


class ProcessDied(Exception):
    def __init__(self, reason: str, could_not_start: bool = False) -> None:
        super().__init__(reason)
        self.could_not_start = could_not_start


class Process(ABC):
    """Holds a `ReaderShell`, and runs the calls to it in order."""

    @abstractmethod
    def ask(self, method: str, *arguments: object) -> Ticket:
        """Calls a method of the shell. It neither waits nor fails."""

    @abstractmethod
    def wait(self, ticket: Ticket, seconds: float) -> bool:
        """Returns whether the call has ended within that time, by a result or by a death."""

    @abstractmethod
    def get(
        self,
        ticket: Ticket,
        timeout: float,
        explain: Callable[[], str],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """Returns the result, or raises `ProcessDied`. `meanwhile` is called every second."""

    @abstractmethod
    def kill(self) -> None: ...


class Launcher(ABC):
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
    def last_report(self, reader: int, dead: Any) -> Report | None:
        """Returns the last report of the `dead` process, which was that reader."""

    def end_search(self) -> None:
        """No reader is being watched."""

    def explain_start(self, reader: int) -> str:
        return f"reader {reader} to start on this node, which may be overloaded."

    def close(self) -> None:
        self.end_search()
