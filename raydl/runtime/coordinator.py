"""The actor that serves all shards of a split, and the way to reach it.

The actor is named, and whichever shard first misses it starts it. So a shard needs no handle to
be picklable, and a coordinator that ends with its process or node is replaced by the next call.
"""

import threading
import time
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError

from raydl.core import waiting
from raydl.errors import RaydlError
from raydl.order.plan import Position
from raydl.order.planner import Deal, Planner
from raydl.order.slicing import Slice
from raydl.runtime import cluster
from raydl.runtime.spec import ShardSpec
from raydl.runtime.tickets import Tickets
from raydl.runtime.transport.pickling import Raised

_MOST_DEATHS_IN_A_ROW = 10
_DESERTED_AFTER_SECONDS = 10


class Coordinator:
    """Holds a `Planner`, or for a stream the `Books` of its lanes."""

    def __init__(self, held: Any) -> None:
        self._held = held
        self._identity = uuid.uuid4().hex
        self._last_heartbeat = 0.0

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return (
                self._heartbeat()
                if method == "identity"
                else getattr(self._held, method)(*arguments)
            )
        except Exception as error:
            return Raised.of(error)

    def _heartbeat(self) -> str:
        first, self._last_heartbeat = not self._last_heartbeat, time.monotonic()
        if first:
            own = ray.get_runtime_context().current_actor  # A weak handle: it keeps nothing alive.
            threading.Thread(target=self._end_when_deserted, args=(own,), daemon=True).start()
        return self._identity

    def _end_when_deserted(self, own: Any) -> None:
        """Ray Train's manager starts a stream's coordinator, and may outlive the job's workers."""
        while time.monotonic() - self._last_heartbeat < _DESERTED_AFTER_SECONDS:
            time.sleep(1)
        ray.kill(own)


_CoordinatorActor: Any = ray.remote(Coordinator)


@dataclass
class Question:
    arguments: tuple[Any, ...]
    actor: Any
    ref: Any

    def is_answered(self) -> bool:
        return bool(ray.wait([self.ref], timeout=0)[0])


class CoordinatorLink:
    """The shards of one process share a link. An actor ends with the link that started it."""

    def __init__(self, name: str, held: Any, timeout: float, subject: str) -> None:
        self.session = cluster.session()
        self._subject = subject
        self._replacing = threading.Lock()
        self._name = name
        self._held = held
        self._timeout = timeout
        self._actor = self._find_or_start()

    def ask(self, *arguments: Any) -> Question:
        actor = self._actor
        return Question(arguments, actor, actor.ask.remote(*arguments))

    def answer(self, question: Question) -> Any:
        answer = self._await(question)
        if isinstance(answer, Raised):
            raise answer.rebuild()
        return answer

    def _await(self, question: Question) -> Any:
        for deaths in range(_MOST_DEATHS_IN_A_ROW):
            try:
                return waiting.get(question.ref, self._timeout, self._explain)
            except (RayActorError, ObjectLostError) as error:
                last = str(error)  # The error itself would tie this link into a reference cycle.
            time.sleep(0.05 * deaths)  # Ray takes a moment to free a dead actor's name.
            # Only once a death. Looking the new actor up again would swap the handle that keeps
            # it alive for one that does not.
            with self._replacing:
                if self._actor is question.actor:
                    ray.kill(question.actor)  # Or its name stays taken while anyone has a handle.
                    self._actor = self._find_or_start()
            question = self.ask(*question.arguments)
        raise RaydlError(f"The coordinator died {_MOST_DEATHS_IN_A_ROW} times in a row. {last}")

    def _find_or_start(self) -> Any:
        options = {"name": self._name, "get_if_exists": True, **cluster.on_this_node()}
        return _CoordinatorActor.options(**options).remote(self._held)

    def _explain(self) -> str:
        return f"the coordinator actor {self._name}, which is asked about {self._subject}."


_LINKING = threading.Lock()
_LINKS: weakref.WeakValueDictionary[Any, CoordinatorLink] = weakref.WeakValueDictionary()


def link_to(name: str, held: Any, timeout: float, subject: str) -> CoordinatorLink:
    cluster.connect()
    address = (name, cluster.session())
    with _LINKING:
        link = _LINKS.get(address)
        if link is None:
            link = _LINKS[address] = CoordinatorLink(name, held, timeout, subject)
    return link


class CoordinatedTickets(Tickets):
    """Asks the split's coordinator, and always has the next question under way."""

    def __init__(self, spec: ShardSpec, name: str) -> None:
        super().__init__(spec)
        subject = (
            f"{spec.order.sampler!r}. That sampler may be stuck or slow; loader.plan() runs "
            "it in this process"
        )
        self._link = link_to(name, Planner(spec.order), spec.readers.timeout, subject)

    def seek(self, position: Position, part: Slice) -> None:
        super().seek(position, part)
        self._advance(position)

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._link.answer(self._link.ask("num_steps", epoch, part))

    def _deal(self, needed: bool) -> Deal | None:
        return self._link.answer(self._question) if needed or self._question.is_answered() else None

    def _advance(self, position: Position) -> None:
        self._question = self._link.ask("deal", position, self._part)
