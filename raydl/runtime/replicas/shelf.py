"""One replica puts what its readers have made on a shelf, for the others on its node.

The shelf is a socket without a path, so the first to open it is its keeper, and it ends with that
process. The keeper never waits for anyone: it drops old entries whether or not they were taken.
A large entry is a file in memory, which the others map read-only.
"""

from __future__ import annotations

import os
import socket
import struct
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raydl.core import waiting
from raydl.order.position import Position
from raydl.runtime.transport import messages

PATIENCE = 5.0  # Seconds, for a keeper that is not at work on the step or does not answer.
_SECONDS_A_QUESTION = 1.0
_FEWEST_ENTRIES = 4
_MOST_ENTRIES = 64
_MOST_BYTES = 256 << 20
_TRIES_TO_JOIN = 20
_CREDENTIALS = struct.Struct("3i")

_QUESTION = b"?"
_FOUND = b"f"
_VALUE = b"v"
_BUSY = b"b"  # The keeper is making that step.
_NOT_YET = b"y"
_NEVER = b"n"


class Key(NamedTuple):
    """Names a step. The `run` stands for all else that decides its batch."""

    run: int
    at: Position


class Found(NamedTuple):
    serial: str  # Of the entry.
    note: Any
    value: Any  # `None` if the asker holds that entry already.


class KeeperLost(Exception):
    """The keeper has closed the shelf, died or frozen."""


class _Question(NamedTuple):
    key: Key
    needs_note: bool
    held: str | None
    seconds: float


@dataclass
class _Entry:
    run: int
    positions: frozenset[Position]
    value: messages.Outgoing
    notes: dict[Position, object] = field(default_factory=dict)
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class _Task:
    """The step that the keeper has been asked for last."""

    key: Key
    is_over: bool = False


class Shelf:
    """The keeper's side. A thread for each other replica answers it, also while the loop trains."""

    def __init__(self, listener: socket.socket) -> None:
        self._entries: deque[_Entry] = deque()
        self._task: _Task | None = None
        self._changed = threading.Condition()
        self._sockets = [listener]
        self._pid = os.getpid()
        _OPEN_SHELVES.add(self)
        _start(self._accept, listener)

    def put(self, run: int, positions: Iterable[Position], value: object) -> None:
        """Keeps a copy of the value of some steps."""
        entry = _Entry(run, frozenset(positions), messages.Outgoing(_VALUE, value))
        with self._changed:
            entries = self._entries
            entries.append(entry)
            while len(entries) > _FEWEST_ENTRIES and self._is_too_full():
                entries.popleft()
            self._changed.notify_all()

    def attach(self, key: Key, note: object) -> None:
        """Adds a note about one step to its latest entry."""
        with self._changed:
            if entry := self._find(key, needs_note=False):
                entry.notes[key.at] = note
            self._changed.notify_all()

    @contextmanager
    def making(self, key: Key) -> Iterator[None]:
        """Tells those who ask for this step that it is worth waiting for."""
        task = _Task(key)
        with self._changed:
            self._task = task
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                task.is_over = True
                self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._entries.clear()
            self._task = None

    def close(self) -> None:
        is_a_fork = os.getpid() != self._pid
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                if not is_a_fork:
                    each.shutdown(socket.SHUT_RDWR)  # This wakes its thread.
        self._entries = deque()

    def _is_too_full(self) -> bool:
        size = sum(entry.value.nbytes for entry in self._entries)
        return len(self._entries) > _MOST_ENTRIES or size > _MOST_BYTES

    def _find(self, key: Key, needs_note: bool) -> _Entry | None:
        for entry in reversed(self._entries):
            if entry.run == key.run and key.at in (entry.notes if needs_note else entry.positions):
                return entry
        return None

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                if _is_another_process_of_this_user(connection):
                    self._sockets.append(connection)
                    _start(self._serve, connection)
                else:
                    connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, EOFError):
            while True:
                question = messages.unpack(messages.receive(connection).packed)
                for message in self._answer(question):
                    message.send(connection)

    def _answer(self, question: _Question) -> list[messages.Outgoing]:
        key, needs_note, held, seconds = question
        with self._changed:
            earlier_task = self._task  # It may be of an earlier pass, which went further.

            def is_settled() -> bool:
                return bool(self._find(key, needs_note)) or self._is_past(key, earlier_task)

            self._changed.wait_for(is_settled, seconds)
            entry = self._find(key, needs_note)
            if entry is None:
                is_busy = self._task is not None and self._task.key == key
                kind = _BUSY if is_busy else _NOT_YET
                return [messages.Outgoing(_NEVER if is_settled() else kind, None)]
        found = messages.Outgoing(_FOUND, (entry.serial, entry.notes.get(key.at)))
        return [found] if entry.serial == held else [found, entry.value]

    def _is_past(self, key: Key, earlier_task: _Task | None) -> bool:
        task = self._task
        if task is None or task.key.run != key.run:
            return False
        if task.key.at == key.at:
            return task.is_over
        return task.key.at > key.at and task is not earlier_task


class Visitor:
    """The side of another replica. After any exception, it is of no further use."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        connection.settimeout(_SECONDS_A_QUESTION + PATIENCE)

    def wait_for(self, key: Key, needs_note: bool, held: str | None) -> Found | None:
        """Returns `None` if the step is not to be expected soon."""
        patience = min(PATIENCE, self._timeout / 4)
        question = _Question(key, needs_note, held, min(_SECONDS_A_QUESTION, patience))
        gives_up_at = time.monotonic() + patience
        found = None

        def is_over(_seconds: float) -> bool:
            nonlocal found, gives_up_at
            kind, found = self._ask(question)
            if kind == _BUSY:
                gives_up_at = time.monotonic() + patience
            return kind in (_FOUND, _NEVER) or time.monotonic() > gives_up_at

        def explain() -> str:
            pid, _ = _peer_of(self._connection)
            return f"step {key.at.step} from process {pid}, whose readers this replica shares."

        waiting.until(is_over, self._timeout, explain)
        return found

    def look_for(self, key: Key, seconds: float = 0) -> Found | None:
        _, found = self._ask(_Question(key, needs_note=False, held=None, seconds=seconds))
        return found

    def close(self) -> None:
        self._connection.close()

    def _ask(self, question: _Question) -> tuple[bytes, Found | None]:
        try:
            messages.Outgoing(_QUESTION, question).send(self._connection)
            kind, packed = messages.receive(self._connection)
            if kind != _FOUND:
                return kind, None
            serial, note = messages.unpack(packed)
            value = None
            if serial != question.held:
                value = messages.unpack(messages.receive(self._connection).packed)
            return kind, Found(serial, note, value)
        except BaseException as error:
            self.close()  # An answer may still be on its way, and be taken for the next one.
            if isinstance(error, OSError | EOFError):
                raise KeeperLost from None
            raise


def join(name: str, timeout: float) -> Shelf | Visitor | None:
    """Opens the shelf, or visits it if another process has. Returns `None` if neither works."""
    address = f"\0raydl-replicas-{name}"
    for _ in range(_TRIES_TO_JOIN):
        own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with suppress(OSError):
            own.bind(address)
            own.listen()
            return Shelf(own)
        try:
            own.settimeout(PATIENCE)
            own.connect(address)
        except OSError:  # The keeper is about to listen, or has just ended.
            own.close()
            time.sleep(0.01)
            continue
        if _is_another_process_of_this_user(own):
            return Visitor(own, timeout)
        own.close()
        break
    return None


def _is_another_process_of_this_user(connection: socket.socket) -> bool:
    """Messages are pickles. And shards in one process may be read one after another."""
    pid, user = _peer_of(connection)
    return user == os.geteuid() and pid != os.getpid()


def _peer_of(connection: socket.socket) -> tuple[int, int]:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(packed)
    return pid, user


def _start(work: Any, connection: socket.socket) -> None:
    threading.Thread(target=work, args=(connection,), name="raydl-replicas", daemon=True).start()


_OPEN_SHELVES: weakref.WeakSet[Shelf] = weakref.WeakSet()


def _close_in_a_fork() -> None:
    """Its copies of the sockets would hide the keeper's death, and keep the name taken."""
    for shelf in list(_OPEN_SHELVES):
        shelf.close()


os.register_at_fork(after_in_child=_close_in_a_fork)
