"""Which of a fixed number of buffers a reader may fill. It knows nothing of memory or CUDA.

free ──lend──► lent ──hold──► held ──its event has happened──► free
                └──────────────recall─────────────────────────►
"""

from collections import deque
from typing import Protocol


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Slots:
    """For one reader, which fills the slots in the order that they were lent."""

    def __init__(self, count: int) -> None:
        self._free = deque(range(count))
        self._lent: set[int] = set()
        self._held: deque[tuple[int, Event]] = deque()

    def lend(self) -> int | None:
        """A slot that the consumer is done with, or `None` if the reader has them all."""
        while self._held and (self._held[0][1].query() or not self._free):
            self._held[0][1].synchronize()
            self._free.append(self._held.popleft()[0])
        if not self._free:
            return None
        slot = self._free.popleft()
        self._lent.add(slot)
        return slot

    def hold(self, slot: int, until: Event) -> None:
        """A filled slot is being copied from."""
        self._lent.remove(slot)
        self._held.append((slot, until))

    def recall(self) -> None:
        """Nobody wants what the lent slots hold. The reader may still fill them, but that comes
        before whatever it is asked for next, so they can be lent to it again."""
        self._free.extend(sorted(self._lent))
        self._lent.clear()
