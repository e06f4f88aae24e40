"""Indexed data and streams differ in one thing only: how a step becomes rows.

An `Order` is plain data, with two working halves. In the shard, its `Dispatcher` says what to ask
of each reader. In a reader, its `RowReader` answers with rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.data.base import Data
from raydl.errors import warn
from raydl.order import state
from raydl.order.plan import Sampling
from raydl.order.position import Position
from raydl.order.probes import Probes
from raydl.order.slicing import Rebatched, Slice
from raydl.order.state import Run, State
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext
from raydl.streams.sync.progress import Progress

Request = Any  # Each order has its own kind, which only its two halves look into.
Message = tuple[Any, ...]  # The name of a method of the coordinator's state, and its arguments.


class Answer(Protocol):
    def is_ready(self) -> bool: ...

    def get(self) -> Any: ...


class Link(Protocol):
    """The way to the coordinator, which holds `Order.shared_state()` for all shards of a split."""

    def ask(self, *message: object) -> Answer: ...

    def is_reachable(self) -> bool:
        """Whether asking would need no Ray to be started."""

    def keep_informed(self, messages: Callable[[], Sequence[Message]]) -> None:
        """Send these to every new coordinator, even while this rank is busy or blocked."""


@dataclass(frozen=True)
class Rank:
    number: int
    world_size: int
    part: Slice


class Requests(NamedTuple):
    stops: list[Position]  # Of some consecutive steps, and then where the run goes on.
    by_reader: dict[int, Request]


class Verdict(NamedTuple):
    """On a step that exists."""

    global_size: int | None  # Unknown where it would need a wait.
    fillers: Mapping[int, Request] = {}  # What to ask of readers that had no row for it.


class RawRows(NamedTuple):
    columns: Columns
    rows: StepRows
    progress: Progress | None = None
    # Which rows were asked for, if there are also some that were read only to be mixed with those.
    own: np.ndarray | None = None


class Order(ABC):
    # Whether a step's rows are known without reading, so that no rank needs to hear from another.
    has_indices: ClassVar[bool]
    why_no_length: ClassVar[str]
    data: Data
    batch_size: int
    seed: int
    lanes: int
    probes: Probes
    slicing = "contiguous"
    window_steps: int | None = None  # See `ReadContext`.
    knows_global_size = True  # In the readers.
    sampler_name: str | None = None
    shuffles: bool  # False unless the loader is known to.

    @abstractmethod
    def describe_run(self, batch_size: int) -> Run:
        """As it is, or would be with another batch size."""

    @abstractmethod
    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        """An epoch that has had this batch size throughout."""

    @abstractmethod
    def why_no_rebatch(self, begun: Rebatched) -> str | None: ...

    def locate(
        self, saved: Mapping[str, Any], strict: bool, rebatch: bool
    ) -> tuple[Position, Rebatched | None]:
        """Where a saved state goes on."""
        size = state.batch_size_of(saved) if rebatch else self.batch_size
        at = state.load(saved, self.describe_run(size), self.probes, strict)
        if not at.step or size == self.batch_size:
            return at, state.rebatched_of(saved) if at.step else None
        begun = state.rebatched_of(saved) or self.as_begun(at.epoch, size)
        if reason := self.why_no_rebatch(begun):
            change = f"from global_batch_size={size} to {self.batch_size}"
            return state.refuse(at, f"An epoch cannot change {change}: {reason}.", strict), None
        step, rebatched = begun.moved(at.step, size, self.batch_size)
        is_plain = rebatched == self.as_begun(at.epoch, self.batch_size)
        return Position(at.epoch, step), None if is_plain else rebatched

    def check_world(self, count: int, slicing: str) -> None:
        """Warn if this many slices would be read inefficiently."""
        if (
            self.lanes > 1
            and count > 1
            and slicing == "strided"
            and not self.data.traits.is_sequential
        ):
            warn('With slicing="strided", every rank reads the chunks of all lanes.')

    def may_fill_a_batch(self) -> bool:
        """False if it is plain without any work that the first epoch has no full batch."""
        return True

    @abstractmethod
    def sampling(self) -> Sampling:
        """The indices of all steps, or an error if there are none."""

    @abstractmethod
    def replays_to_seek(self) -> bool:
        """Returns whether a new process can reach a step only by going through those before it."""

    @abstractmethod
    def uses_coordinator(self, part: Slice) -> bool: ...

    @abstractmethod
    def shared_state(self) -> object:
        """What a new coordinator holds. Its repr says what it is asked about."""

    @abstractmethod
    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher: ...

    @abstractmethod
    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        """`is_good` tells whether one raw row can be transformed."""


class Dispatcher(ABC):
    @abstractmethod
    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        """With `cuts`, the readers divide the rows of each step there. Else they take turns."""

    @abstractmethod
    def requests(self, steps: int, needed: bool) -> Requests | None:
        """For up to this many further steps. None come at a step that is known not to exist.

        Unless they are `needed` now, none come either if that would mean a wait or an error.
        """

    def note(self, epoch: int, progress: Progress) -> None:
        """What a reader has found out."""

    @abstractmethod
    def confirm(self, at: Position, arrived: Mapping[int, StepRows]) -> Verdict | None:
        """Given the rows from each reader that had any. `None` if the epoch has no such step."""

    @abstractmethod
    def describe(self, requests: Requests) -> str:
        """For a message about a long wait."""

    @abstractmethod
    def num_steps(self, epoch: int, part: Slice) -> int | None:
        """`None` if the epoch is endless, or if only reading it can tell."""

    @abstractmethod
    def is_endless(self, epoch: int) -> bool: ...

    def has_step(self, at: Position, part: Slice) -> bool:
        """Of the position after a delivered step, which a plan has moved past an epoch's end."""
        return True

    @abstractmethod
    def save(self, at: Position, part: Slice) -> State: ...

    def restore(self, saved: Mapping[str, object], at: Position, part: Slice) -> None:
        """Take from a state whatever it holds besides its position."""

    def forget(self) -> None:
        """Let go of all that is under way."""


class RowReader(ABC):
    @abstractmethod
    def read(self, request: Request) -> RawRows: ...

    @abstractmethod
    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        """Raw samples to try in a bad one's place, each with its index."""
