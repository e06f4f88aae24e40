"""A shard's way to its coordinator. It is picklable, and connects when it is first used."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from raydl.order.base import Message
from raydl.runtime.session import ray_session

if TYPE_CHECKING:
    from raydl.runtime.coordinator import Connection, Question

HEARTBEAT = "heartbeat"  # The coordinator answers this message with its identity.
_HEARTBEAT_SECONDS = 1.0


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
