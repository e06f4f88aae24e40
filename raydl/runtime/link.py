"""A shard's way to its coordinator. It is picklable, and connects when it is first used."""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from raydl.order.base import Message, Order
from raydl.runtime.session import ray_session

if TYPE_CHECKING:
    from raydl.runtime.coordinator import Connection, Question
    from raydl.runtime.spec import ShardSpec

HEARTBEAT = "heartbeat"  # The coordinator answers this message with its identity.
_HEARTBEAT_SECONDS = 1.0
_MOST_SHARDS_WITHOUT_RELAYS = 64
CALLERS_AN_ACTOR = 24  # Each may call 30 times a second, and a call takes up to a millisecond.


class CoordinatorLink:
    """Implements `order.base.Link` with a Ray actor. `shared_state` makes what a new one holds."""

    def __init__(self, name: str, shared_state: Callable[[], object], timeout: float) -> None:
        self.name = name
        self._shared_state = shared_state
        self._timeout = timeout
        self._messages: Callable[[], Sequence[Message]] | None = None
        self._connection: Connection | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_connection": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        # A stream's coordinator ends when its heartbeats do, so they begin even if no read does.
        if self._messages and self.is_reachable():
            self.connect()

    def without_the_order(self) -> CoordinatorLink:
        """Returns a link that holds a shared state, and not the data from which that is made."""
        return CoordinatorLink(self.name, partial(copy.copy, self._shared_state()), self._timeout)

    def ask(self, *message: object) -> Question:
        return self.connect().ask(*message)

    def is_reachable(self) -> bool:
        return ray_session() is not None

    def keep_informed(self, messages: Callable[[], Sequence[Message]]) -> None:
        self._messages = messages

    def connect(self) -> Connection:
        connection = self._connection
        if connection is None or connection.session != ray_session():
            from raydl.runtime import coordinator

            connection = coordinator.connect(self.name, self._shared_state, self._timeout)
            self._connection = connection
            if self._messages:
                _Heartbeat(self, connection).start()
        return connection

    def close(self) -> None:
        self._connection = None

    def uses(self, connection: Connection) -> bool:
        return connection is self._connection and connection.session == ray_session()

    def messages_for_a_new_coordinator(self) -> Sequence[Message]:
        return self._messages() if self._messages else ()


def link_to_coordinator(spec: ShardSpec) -> CoordinatorLink | None:
    if spec.coordinator is None:
        return None
    return CoordinatorLink(spec.coordinator, spec.order.shared_state, spec.readers.timeout)


def link_for(spec: ShardSpec) -> CoordinatorLink | None:
    """Returns a shard's link. Very many shards reach their coordinator through a tree of relays."""
    return links_towards(spec)[-1] if spec.coordinator else None


def links_towards(spec: ShardSpec) -> list[CoordinatorLink]:
    """Returns links to the coordinator, and to each relay from there to this shard.

    A relay is an actor of the same kind, so it is found, started and replaced in the same way.
    """
    coordinator = link_to_coordinator(spec)
    assert coordinator
    rank = spec.rank
    if rank.world_size <= _MOST_SHARDS_WITHOUT_RELAYS:
        return [coordinator]
    widths = [max(CALLERS_AN_ACTOR // rank.replicas, 1)]  # The slices of a relay, by level.
    while widths[-1] * CALLERS_AN_ACTOR < rank.part.count:
        widths.append(widths[-1] * CALLERS_AN_ACTOR)
    links = [coordinator]
    for width in reversed(widths):
        first = rank.part.number - rank.part.number % width
        slices = range(first, min(first + width, rank.part.count))
        make_relay = partial(_relay, spec.order, links[-1], slices)
        name = f"{spec.coordinator}-relay-{width}-{first}"
        links.append(CoordinatorLink(name, make_relay, spec.readers.timeout))
    return links


def _relay(order: Order, above: CoordinatorLink, slices: range) -> object:
    return order.relay(above.without_the_order(), slices)


class _Heartbeat:
    """Tells the coordinator that this rank is alive, and informs each successor of it.

    It has a thread of its own, because the rank may be busy or wait at a barrier while another rank
    needs what it knows. It keeps neither the link nor the connection alive.
    """

    def __init__(self, link: CoordinatorLink, connection: Connection) -> None:
        self._link = weakref.ref(link)
        self._connection = weakref.ref(connection)
        self._informed_identity: str | None = None
        connection.ask(HEARTBEAT)  # The first, however soon this process ends.

    def start(self) -> None:
        threading.Thread(target=self._run, name="raydl-heartbeat", daemon=True).start()

    def beat(self) -> bool:
        """Returns False once the connection is over."""
        link = self._link()
        connection = self._connection()
        if link is None or connection is None:
            return False
        try:
            if not link.uses(connection):
                return False
            identity = connection.ask(HEARTBEAT).get()
            if identity != self._informed_identity:
                for message in link.messages_for_a_new_coordinator():
                    connection.ask(*message).get()
                self._informed_identity = identity
        except Exception:  # It was closed meanwhile, or the rank itself will meet the same trouble.
            pass
        return True

    def _run(self) -> None:
        while self.beat():
            time.sleep(_HEARTBEAT_SECONDS)
