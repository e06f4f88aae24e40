"""The interface between the runtime and the two kinds of order, indexed data and streams.

They differ in one thing only: how a step becomes rows. An `Order` is plain data, with two working
halves. In the shard, its `Dispatcher` says what to ask of each reader. In a reader, its
`RowReader` answers with rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.data.base import Data
from raydl.data.origins import NO_IDS
from raydl.errors import warn
from raydl.order import state
from raydl.order.plan import Sampling
from raydl.order.position import Position
from raydl.order.probes import Probes
from raydl.order.slicing import Rebatched, Slice
from raydl.order.state import Fingerprint, SavedState, State
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext

# The runtime only carries these between the two halves of an order, which choose their types.
Request = Any  # From the dispatcher to a reader.
Progress = Any  # Back from a reader: what it has found out by reading.

Message = tuple[Any, ...]  # The name of a method of `Order.shared_state()`, and its arguments.


class Answer(Protocol):
    """The coordinator's answer, which may still be on its way."""

    def is_ready(self) -> bool: ...

    def get(self) -> Any: ...


class Link(Protocol):
    """The way to the coordinator, which holds `Order.shared_state()` for all shards of a split."""

    def ask(self, *message: object) -> Answer:
        """Sends a `Message`, without waiting for the answer."""

    def is_reachable(self) -> bool:
        """Returns whether asking would need no Ray to be started."""

    def keep_informed(self, messages: Callable[[], Sequence[Message]]) -> None:
        """Sends these to every new coordinator, even while this rank is busy or blocked."""


@dataclass(frozen=True)
class Rank:
    """One of a job's training processes, and the part of each global batch that it gets."""

    number: int
    world_size: int
    part: Slice
    mesh_group: tuple[int, ...] = ()  # The `data_parallel_group`, if a device mesh has stated it.

    @property
    def replicas(self) -> int:
        """How many ranks get each slice."""
        return max(self.world_size // self.part.count, 1)

    @property
    def data_parallel_group(self) -> Sequence[int]:
        """A rank for each slice, with this one among them."""
        return self.mesh_group or range(self.number % self.replicas, self.world_size, self.replicas)


class Requests(NamedTuple):
    """What to ask of the readers for some consecutive steps."""

    stops: list[Position]  # The position of each step, and then the one after the last.
    by_reader: dict[int, Request]


class StaleRequests(Exception):
    """The dispatcher has found that the requests from this step on asked for the wrong rows."""


class Verdict(NamedTuple):
    """The dispatcher's confirmation that a step exists."""

    global_size: int
    fillers: Mapping[int, Request] = {}  # What to ask of the readers that had no row for the step.


class RawRows(NamedTuple):
    """A reader's rows before any transform."""

    columns: Columns
    rows: StepRows
    progress: Progress | None = None
    # Marks the rows that were asked for, if others were read only to be mixed with those.
    own: np.ndarray | None = None


class Order(ABC):
    """Decides which rows each step has.

    Attributes:
        has_indices: Whether a step's rows are known without reading. Then no rank needs to hear
            from another.
        why_no_length: The message for `len()` where an epoch has no known length.
        latest_version: The `order_version` of a run that starts now.
        lanes: How many lanes the global batch has, or 0 if any position may hold any row.
        slicing: The loader's default for how ranks divide a global batch.
        window_steps: A chunk that is not read for this many steps is not needed again.
        knows_global_size: Whether a reader can tell how many rows a step has on all ranks.
        shuffles: Whether the rows are known to be shuffled.
        excluded: The indices or IDs of the rows that no batch may hold, in ascending order.
        has_uncounted_fillers: Whether only a row's own rank knows that it has become a filler.
    """

    has_indices: ClassVar[bool]
    why_no_length: ClassVar[str]
    latest_version: ClassVar[int] = state.ORDER_VERSION
    data: Data
    batch_size: int
    seed: int
    lanes: int
    probes: Probes
    slicing = "contiguous"
    window_steps: int | None = None
    knows_global_size = True
    sampler_name: str | None = None
    shuffles: bool
    excluded = NO_IDS
    has_uncounted_fillers = False

    @abstractmethod
    def describe_run(self, batch_size: int) -> Fingerprint:
        """Returns the fingerprint that a state would have with this batch size."""

    @abstractmethod
    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        """Describes an epoch that has had this batch size from its start."""

    @abstractmethod
    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        """Returns the reason, if such an epoch cannot go on with this order's batch size."""

    def exclude(self, ids: np.ndarray) -> None:
        self.excluded = np.unique(ids)

    def remixed(self, saved: SavedState) -> SavedState:
        """Returns the state from which this order's data goes on, if it is a changed mix."""
        return saved

    def regrown(self, saved: SavedState) -> SavedState:
        """Returns a state with this order's lanes, if its batch is larger and can have more."""
        return saved

    def locate(
        self, saved: SavedState, strict: bool, rebatch: bool
    ) -> tuple[Position, Rebatched | None]:
        """Checks a saved state, and returns where it goes on and how its epoch was rebatched."""
        saved_size = state.batch_size_of(saved) if rebatch else self.batch_size
        run = self.describe_run(saved_size)
        saved = state.with_current_content(saved, run, self.data)
        at = state.load(saved, run, self.latest_version, self.probes, strict)
        if at.step == 0:
            return at, None
        if saved_size == self.batch_size:
            return at, state.rebatched_of(saved)

        begun = state.rebatched_of(saved) or self.as_begun(at.epoch, saved_size)
        if reason := self.why_no_rebatch(begun):
            change = f"from global_batch_size={saved_size} to {self.batch_size}"
            return state.refuse(at, f"An epoch cannot change {change}: {reason}.", strict), None
        step, rebatched = begun.moved(at.step, saved_size, self.batch_size)
        if rebatched == self.as_begun(at.epoch, self.batch_size):  # It is back in step.
            return Position(at.epoch, step), None
        return Position(at.epoch, step), rebatched

    def check_world(self, count: int, slicing: str) -> None:
        """Warns if this many slices would be read inefficiently."""
        divides_lanes = self.lanes > 1 and count > 1
        if divides_lanes and slicing == "strided" and not self.data.traits.is_sequential:
            warn('With slicing="strided", every rank reads the chunks of all lanes.')

    def may_fill_a_batch(self) -> bool:
        """Returns False if it is plain without any work that the first epoch has no full batch."""
        return True

    @abstractmethod
    def sampling(self) -> Sampling:
        """Returns the indices of all steps. An order without indices raises an error."""

    @abstractmethod
    def replays_to_seek(self) -> bool:
        """Returns whether a new process can reach a step only by going through those before it."""

    @abstractmethod
    def uses_coordinator(self, part: Slice) -> bool:
        """Returns whether the shards of a split into such slices share a coordinator."""

    @abstractmethod
    def shared_state(self) -> object:
        """Returns what a new coordinator holds. Its repr says what it is asked about."""

    @abstractmethod
    def relay(self, coordinator: Link, slices: range) -> object:
        """Returns what answers in the coordinator's place for some of very many slices."""

    @abstractmethod
    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        """Returns the half that works in a shard."""

    @abstractmethod
    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        """Returns the half that works in a reader.

        `is_good` tells whether one raw row can be transformed.
        """


class Dispatcher(ABC):
    """Tells a shard what to request from its readers, and whether the steps exist."""

    @abstractmethod
    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        """Makes the next requests begin at a position.

        With `cuts`, the readers divide the rows of each step there. Otherwise they take turns.
        """

    @abstractmethod
    def requests(self, steps: int, needed: bool) -> Requests | None:
        """Returns the requests for up to this many further steps.

        It returns `None` at a step that is known not to exist. Unless the steps are `needed` now,
        it also does so in place of a wait or an error.
        """

    def without_rows(self, request: Request) -> Request:
        """Returns a request that only moves its reader on. An order with indices needs none."""
        raise NotImplementedError

    def history(self, at: Position) -> object:
        """Returns whatever a loaded state has decided about a step's rows, besides its `Slice`."""
        return None

    def follow(self, at: Position, progress: Sequence[Progress]) -> None:
        """Stands for `note` and `confirm` at a step that a replica's readers have read."""

    def note(self, epoch: int, progress: Progress) -> None:
        """Takes in what a reader has found out."""

    @abstractmethod
    def confirm(self, at: Position, arrived: Collection[int], planned_size: int) -> Verdict | None:
        """Returns `None` if the epoch has no such step, and may raise `StaleRequests`.

        `arrived` has the readers that had rows for it, and `planned_size` its global size as they
        know it.
        """

    @abstractmethod
    def describe(self, requests: Requests) -> str:
        """Returns a phrase about the requests, for a message about a long wait."""

    @abstractmethod
    def num_steps(self, epoch: int, part: Slice) -> int | None:
        """Returns `None` if the epoch is endless, or if only reading it can tell."""

    @abstractmethod
    def short_steps(self, epoch: int, part: Slice) -> list[int]:
        """Returns the rows of each step that is not full, in an epoch that has a length."""

    @abstractmethod
    def is_endless(self, epoch: int) -> bool: ...

    def has_step(self, at: Position, part: Slice) -> bool:
        """Returns whether the position that follows a delivered step has a batch.

        With a plan it always has, since the position has moved on to the next epoch if need be.
        """
        return True

    @abstractmethod
    def save(self, at: Position, part: Slice) -> State:
        """Returns the state from which the run goes on at this position."""

    def restore(self, saved: SavedState, at: Position, part: Slice) -> None:
        """Takes from a state whatever it holds besides its position."""

    def begin_pass(self, at: Position, has_changed: bool) -> None:
        """`has_changed` says that the user's objects are known to differ from the last pass."""

    def keeping_its_place(self) -> AbstractContextManager[None]:
        """Within this, a `seek` leaves the loaded state and the pass under way as they are."""
        return nullcontext()

    def forget(self) -> None:
        """Lets go of all that is under way."""


class RowReader(ABC):
    """Reads the rows that a dispatcher's requests name."""

    @abstractmethod
    def read(self, request: Request) -> RawRows: ...

    @abstractmethod
    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        """Yields raw samples to try in a bad one's place, each with its index."""
