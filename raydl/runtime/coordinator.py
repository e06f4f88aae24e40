"""The actor that serves all shards of a split, and the way to reach it.

The actor is named, and whichever shard first misses it starts it. So a shard needs no handle to
be picklable, and a coordinator that ends with its process or node, or freezes, is replaced by the
next call.
"""

import threading
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, RayActorError

from raydl.errors import RaydlError
from raydl.order.base import Message
from raydl.runtime import cluster
from raydl.runtime.link import HEARTBEAT
from raydl.runtime.session import ray_session
from raydl.runtime.transport.pickling import Raised

_MOST_DEATHS_IN_A_ROW = 10
_DESERTED_AFTER_SECONDS = 10  # Without a heartbeat.
_FROZEN_AFTER_SECONDS = 5  # Without an answer to a ping.
_SLOWER_AT_START = 12  # Starting may mean importing torch on a crowded node.


class Coordinator:
    """Holds an order's shared state: a `Planner`, a `Hub`, or a relay of either."""

    def __init__(self, shared_state: object) -> None:
        self._shared_state = shared_state
        self._identity = uuid.uuid4().hex
        self._last_heartbeat = 0.0
        if start := getattr(shared_state, "start", None):  # It has work between calls.
            start()

    def ask(self, method: str, *arguments: object) -> object:
        """Calls a method of the shared state, and returns its result or what it has raised."""
        try:
            if method == HEARTBEAT:
                return self._note_heartbeat()
            return getattr(self._shared_state, method)(*arguments)
        except Exception as error:
            return Raised.of(error)

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """Runs in its own thread, so that a busy coordinator answers and a frozen one does not."""

    def _note_heartbeat(self) -> str:
        is_first = not self._last_heartbeat
        self._last_heartbeat = time.monotonic()
        if is_first:
            own = ray.get_runtime_context().current_actor  # A weak handle: it keeps nothing alive.
            threading.Thread(target=self._end_when_deserted, args=(own,), daemon=True).start()
        return self._identity

    def _end_when_deserted(self, own: ActorHandle) -> None:
        # Ray Train's manager starts a stream's coordinator, and may outlive the job's workers.
        while time.monotonic() - self._last_heartbeat < _DESERTED_AFTER_SECONDS:
            time.sleep(1)
        ray.kill(own)


_CoordinatorActor = ray.remote(concurrency_groups={"ping": 1})(Coordinator)  # type: ignore[call-overload]


class _Frozen(Exception):
    """The coordinator has not answered a ping in time."""


class _Ping(NamedTuple):
    answer: ray.ObjectRef
    deadline: float


@dataclass
class Question:
    """A message that has been sent. `get` sends it again if the coordinator dies."""

    connection: "Connection"
    message: Message
    actor: ActorHandle
    ref: ray.ObjectRef

    def is_ready(self) -> bool:
        return _is_ready(self.ref)

    def get(self) -> Any:
        answer = self.connection.wait_for(self)
        if isinstance(answer, Raised):
            raise answer.rebuild()
        return answer


class Connection:
    """Finds, starts and replaces the coordinator for all the shards of one process.

    The actor ends with the connection that has started it.
    """

    def __init__(self, name: str, shared_state: object, timeout: float) -> None:
        self.session = ray_session()
        self._replacing = threading.Lock()
        self._name = name
        self._shared_state = shared_state
        self._timeout = timeout
        self._patience = _FROZEN_AFTER_SECONDS
        self._find_or_start()

    def ask(self, *message: object) -> Question:
        actor = self._actor
        return Question(self, message, actor, actor.ask.remote(*message))

    def wait_for(self, question: Question) -> Any:
        for deaths in range(_MOST_DEATHS_IN_A_ROW):
            try:
                return cluster.get(
                    question.ref, self._timeout, self._explain, self._raise_if_frozen
                )
            except (RayActorError, ObjectLostError, _Frozen) as error:
                reason = str(error)  # The error itself would tie this object into a cycle.
            time.sleep(0.05 * deaths)  # Ray takes a moment to free a dead actor's name.
            # Once for each death. Looking the new actor up again would swap the handle that keeps
            # it alive for one that does not.
            with self._replacing:
                if self._actor is question.actor:
                    ray.kill(question.actor)  # Or its name stays taken while anyone has a handle.
                    self._find_or_start()
            question = self.ask(*question.message)
        raise RaydlError(f"The coordinator died {_MOST_DEATHS_IN_A_ROW} times in a row. {reason}")

    def _find_or_start(self) -> None:
        options = {"name": self._name, "get_if_exists": True, **cluster.on_this_node()}
        self._actor = _CoordinatorActor.options(**options).remote(self._shared_state)
        seconds_to_start = min(_SLOWER_AT_START * self._patience, self._timeout / 2)
        self._ping(max(seconds_to_start, self._patience))

    def _ping(self, seconds: float) -> None:
        self._latest_ping = _Ping(self._actor.ping.remote(), time.monotonic() + seconds)

    def _raise_if_frozen(self) -> None:
        with self._replacing:
            if _is_ready(self._latest_ping.answer):
                self._ping(self._patience)
            elif time.monotonic() > self._latest_ping.deadline:
                self._patience *= 2  # In case it is only a sampler that holds the GIL for long.
                raise _Frozen("It stopped answering.")

    def _explain(self) -> str:
        return f"the coordinator actor {self._name}, which is asked about {self._shared_state!r}."


_CONNECTING = threading.Lock()
_CONNECTIONS: weakref.WeakValueDictionary[object, Connection] = weakref.WeakValueDictionary()


def connect(name: str, shared_state: Callable[[], object], timeout: float) -> Connection:
    """Returns this process's connection to the coordinator of that name."""
    cluster.connect()
    address = (name, ray_session())
    with _CONNECTING:
        connection = _CONNECTIONS.get(address)
        if connection is None:
            connection = Connection(name, shared_state(), timeout)
            _CONNECTIONS[address] = connection
    return connection


def _is_ready(ref: ray.ObjectRef) -> bool:
    ready, _ = ray.wait([ref], timeout=0)
    return bool(ready)
