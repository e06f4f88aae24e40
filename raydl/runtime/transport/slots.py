"""Tracks which of a fixed number of buffers a reader may fill. It knows nothing of CUDA.

free ──lend──► lent ──hold──► held ──its event has happened──► free
                └──────────────recall─────────────────────────►
"""

from collections import deque
from typing import Protocol


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Slots:
    """Holds the slots of one reader, which fills them in the order that they were lent."""

    def __init__(self, count: int) -> None:
        self._free = deque(range(count))
        self._lent: set[int] = set()
        self._held: deque[tuple[int, Event]] = deque()

    def lend(self) -> int | None:
        """Returns a slot that the consumer is done with, or `None` if the reader has them all."""
        while self._held:
            oldest, event = self._held[0]
            if not event.query() and self._free:
                break
            event.synchronize()
            self._held.popleft()
            self._free.append(oldest)
        if not self._free:
            return None
        slot = self._free.popleft()
        self._lent.add(slot)
        return slot

    def hold(self, slot: int, until: Event) -> None:
        """Keeps a filled slot from being lent while it is copied from."""
        self._lent.remove(slot)
        self._held.append((slot, until))

    def recall(self) -> None:
        """Frees the lent slots, whose contents nobody wants any more.

        The reader may still fill them, but that comes before whatever it is asked for next.
        """
        self._free.extend(sorted(self._lent))
        self._lent.clear()
