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
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, RayActorError

from raydl.errors import RaydlError
from raydl.order.base import Message
from raydl.runtime import cluster
from raydl.runtime.session import ray_session
from raydl.runtime.transport.pickling import Raised

_MOST_DEATHS_IN_A_ROW = 10
_DESERTED_AFTER_SECONDS = 10
_FROZEN_AFTER_SECONDS = 5  # Without an answer to a ping.
_SLOWER_AT_START = 12


class Coordinator:
    """Holds an order's shared state: a `Planner`, or a `StreamProgress`."""

    def __init__(self, held: object) -> None:
        self._held = held
        self._identity = uuid.uuid4().hex
        self._last_heartbeat = 0.0

    def ask(self, method: str, *arguments: object) -> object:
        try:
            return (
                self._heartbeat()
                if method == "identity"
                else getattr(self._held, method)(*arguments)
            )
        except Exception as error:
            return Raised.of(error)

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """In a thread of its own, so that a busy coordinator answers and a frozen one does not."""

    def _heartbeat(self) -> str:
        first, self._last_heartbeat = not self._last_heartbeat, time.monotonic()
        if first:
            own = ray.get_runtime_context().current_actor  # A weak handle: it keeps nothing alive.
            threading.Thread(target=self._end_when_deserted, args=(own,), daemon=True).start()
        return self._identity

    def _end_when_deserted(self, own: ActorHandle) -> None:
        """Ray Train's manager starts a stream's coordinator, and may outlive the job's workers."""
        while time.monotonic() - self._last_heartbeat < _DESERTED_AFTER_SECONDS:
            time.sleep(1)
        ray.kill(own)


_CoordinatorActor = ray.remote(concurrency_groups={"ping": 1})(Coordinator)  # type: ignore[call-overload]


class _Frozen(Exception):
    pass


@dataclass
class Question:
    connection: "Connection"
    message: Message
    actor: ActorHandle
    ref: ray.ObjectRef

    def is_ready(self) -> bool:
        return bool(ray.wait([self.ref], timeout=0)[0])

    def get(self) -> Any:
        answer = self.connection.wait_for(self)
        if isinstance(answer, Raised):
            raise answer.rebuild()
        return answer


class Connection:
    """The shards of one process share one. An actor ends with the connection that started it."""

    def __init__(self, name: str, held: object, timeout: float) -> None:
        self.session = ray_session()
        self._replacing = threading.Lock()
        self._name = name
        self._held = held
        self._timeout = timeout
        self._patience = _FROZEN_AFTER_SECONDS
        self._find_or_start()

    def ask(self, *message: object) -> Question:
        actor = self._actor
        return Question(self, message, actor, actor.ask.remote(*message))

    def wait_for(self, question: Question) -> Any:
        for deaths in range(_MOST_DEATHS_IN_A_ROW):
            try:
                return cluster.get(question.ref, self._timeout, self._explain, self._check_pulse)
            except (RayActorError, ObjectLostError, _Frozen) as error:
                last = str(error)  # The error itself would tie this object into a reference cycle.
            time.sleep(0.05 * deaths)  # Ray takes a moment to free a dead actor's name.
            # Only once a death. Looking the new actor up again would swap the handle that keeps
            # it alive for one that does not.
            with self._replacing:
                if self._actor is question.actor:
                    ray.kill(question.actor)  # Or its name stays taken while anyone has a handle.
                    self._find_or_start()
            question = self.ask(*question.message)
        raise RaydlError(f"The coordinator died {_MOST_DEATHS_IN_A_ROW} times in a row. {last}")

    def _find_or_start(self) -> None:
        options = {"name": self._name, "get_if_exists": True, **cluster.on_this_node()}
        self._actor = _CoordinatorActor.options(**options).remote(self._held)
        # Starting may mean importing torch on a crowded node.
        self._ping(max(min(_SLOWER_AT_START * self._patience, self._timeout / 2), self._patience))

    def _ping(self, seconds: float) -> None:
        self._pulse = self._actor.ping.remote(), time.monotonic() + seconds

    def _check_pulse(self) -> None:
        with self._replacing:
            answer, deadline = self._pulse
            if ray.wait([answer], timeout=0)[0]:
                self._ping(self._patience)
            elif time.monotonic() > deadline:
                self._patience *= 2  # In case it is only a sampler that holds the GIL for long.
                raise _Frozen("It stopped answering.")

    def _explain(self) -> str:
        return f"the coordinator actor {self._name}, which is asked about {self._held!r}."


_CONNECTING = threading.Lock()
_CONNECTIONS: weakref.WeakValueDictionary[object, Connection] = weakref.WeakValueDictionary()


def connect(name: str, held: Callable[[], object], timeout: float) -> Connection:
    cluster.connect()
    address = (name, ray_session())
    with _CONNECTING:
        connection = _CONNECTIONS.get(address)
        if connection is None:
            connection = _CONNECTIONS[address] = Connection(name, held(), timeout)
    return connection
