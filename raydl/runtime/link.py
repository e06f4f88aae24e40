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

_HEARTBEAT_SECONDS = 1.0


class CoordinatorLink:
    def __init__(self, name: str, shared_state: Callable[[], object], timeout: float) -> None:
        self.name = name
        self._shared_state, self._timeout = shared_state, timeout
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
        if self._connection is None or self._connection.session != ray_session():
            from raydl.runtime import coordinator

            self._connection = coordinator.connect(self.name, self._shared_state, self._timeout)
            if self._messages:
                self._connection.ask("identity")  # The first heartbeat, however soon this ends.
                threading.Thread(
                    target=_beat,
                    args=(weakref.WeakMethod(self._inform), id(self._connection)),
                    name="raydl-heartbeat",
                    daemon=True,
                ).start()
        return self._connection

    def close(self) -> None:
        self._connection = None

    def _inform(self, connection_id: int, known: str) -> str | None:
        """Returns the coordinator's identity, or `None` once that connection is over."""
        connection, messages = self._connection, self._messages
        if not (connection and messages) or id(connection) != connection_id:
            return None
        try:
            if connection.session != ray_session():
                return None
            if known != (identity := connection.ask("identity").get()):
                for message in messages():
                    connection.ask(*message).get()
        except Exception:  # Closed meanwhile, or the rank itself will meet the same trouble.
            return known
        return identity


def _beat(method: weakref.WeakMethod[Callable[[int, str], str | None]], connection_id: int) -> None:
    known: str | None = ""
    while known is not None and (inform := method()):
        known = inform(connection_id, known)
        del inform
        time.sleep(_HEARTBEAT_SECONDS)
