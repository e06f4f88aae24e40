"""The actor that evaluates a split's sampler, and the way to reach it.

The actor is named, and whichever shard first misses it starts it. So a shard needs no handle to
be picklable, and a coordinator that ends with its process or node is replaced by the next call.
"""

import time
import weakref
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError

from raydl.errors import RaydlError
from raydl.runtime import cluster, waiting
from raydl.runtime.assignment import Assignment
from raydl.runtime.tickets import Tickets
from raydl.runtime.transport import Raised
from raydl.samplers.plan import Order, Position
from raydl.samplers.planner import Deal, Planner
from raydl.samplers.slicing import Slice

_MOST_DEATHS_IN_A_ROW = 10


class Coordinator:
    def __init__(self, order: Order) -> None:
        self._planner = Planner(order)

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._planner, method)(*arguments)
        except Exception as error:
            return Raised.of(error)


_CoordinatorActor: Any = ray.remote(Coordinator)


@dataclass
class Question:
    arguments: tuple[Any, ...]
    ref: Any

    def is_answered(self) -> bool:
        return bool(ray.wait([self.ref], timeout=0)[0])


class CoordinatorLink:
    """The shards of one process share a link. An actor ends with the link that started it."""

    def __init__(self, name: str, order: Order, timeout: float) -> None:
        self._name = name
        self._order = order
        self._timeout = timeout
        self._actor = self._find_or_start()

    def ask(self, *arguments: Any) -> Question:
        return Question(arguments, self._actor.ask.remote(*arguments))

    def answer(self, question: Question) -> Any:
        """The planner's result, or a `Raised`."""
        for deaths in range(_MOST_DEATHS_IN_A_ROW):
            try:
                return waiting.get(question.ref, self._timeout, self._explain)
            except (RayActorError, ObjectLostError) as error:
                last = str(error)  # The error itself would tie this link into a reference cycle.
            time.sleep(0.05 * deaths)  # Ray takes a moment to free a dead actor's name.
            self._actor = self._find_or_start()
            question = self.ask(*question.arguments)
        raise RaydlError(f"The coordinator died {_MOST_DEATHS_IN_A_ROW} times in a row. {last}")

    def _find_or_start(self) -> Any:
        options = {"name": self._name, "get_if_exists": True, **cluster.on_this_node()}
        return _CoordinatorActor.options(**options).remote(self._order)

    def _explain(self) -> str:
        return (
            f"indices from the coordinator actor {self._name}. Its sampler, "
            f"{self._order.sampler!r}, may be stuck or slow; loader.plan() runs it "
            "in this process."
        )


_LINKS: weakref.WeakValueDictionary[Any, CoordinatorLink] = weakref.WeakValueDictionary()


def _link_to(name: str, order: Order, timeout: float) -> CoordinatorLink:
    address = (name, cluster.session())
    link = _LINKS.get(address)
    if link is None:
        link = _LINKS[address] = CoordinatorLink(name, order, timeout)
    return link


class CoordinatedTickets(Tickets):
    """Asks the split's coordinator, and always has the next question under way."""

    def __init__(self, assignment: Assignment, name: str) -> None:
        super().__init__(assignment)
        self._link = _link_to(name, assignment.order, assignment.readers.timeout)

    def seek(self, position: Position, part: Slice) -> None:
        super().seek(position, part)
        self._advance(position)

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._answer(self._link.ask("num_steps", epoch, part))

    def _deal(self, needed: bool) -> Deal | None:
        return self._answer(self._question) if needed or self._question.is_answered() else None

    def _advance(self, position: Position) -> None:
        self._question = self._link.ask("deal", position, self._part)

    def _answer(self, question: Question) -> Any:
        answer = self._link.answer(question)
        if isinstance(answer, Raised):
            raise answer.rebuild()
        return answer
