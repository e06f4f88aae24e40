"""What the ranks of a stream tell each other: where their lanes stand, and where they end."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from raydl.core import arguments, waiting
from raydl.errors import RaydlError
from raydl.order.lanes import lanes_of
from raydl.order.plan import Position
from raydl.order.progress import Books, Facts, Window
from raydl.order.slicing import Slice
from raydl.runtime.pools.base import ray_session
from raydl.runtime.spec import ShardSpec

_HEARTBEAT_SECONDS = 1.0


class Exchange:
    """A rank answers from its own books where it can, and otherwise asks the coordinator's."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._books = Books(spec.part.batch_size, spec.part.lanes)
        self._repeats = spec.pipeline.source._repeat
        self._link: Any = None
        self.widths = self._books.ledger(0).widths

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_link": None}

    def add(self, epoch: int, facts: Facts) -> None:
        if facts:
            self._books.add(epoch, facts)
            if self._spec.coordinator:
                self._connected().ask("add", epoch, facts)

    def has_step(self, at: Position, whole: bool) -> bool:
        ledger = self._books.ledger(at.epoch)

        def lanes_awaited(ask: bool) -> list[int]:
            if ask:
                ledger.merge_totals(*self._ask("totals", at.epoch))
            answer = ledger.has_step(at.step, whole)
            return answer if isinstance(answer, list) else []

        if self._repeats:
            return True
        self._wait(lanes_awaited, f"whether step {at.step} exists")
        return bool(ledger.has_step(at.step, whole))

    def leaves_rows(self, at: Position) -> bool:
        return self._books.ledger(at.epoch).has_step(at.step, whole=False) is not False

    def global_size(self, at: Position, whole: bool) -> int | None:
        if whole or self._repeats:
            return self._spec.part.batch_size
        return None if self._spec.coordinator else self._books.ledger(at.epoch).rows_at(at.step)

    def windows(self, at: Position, lanes: list[int]) -> dict[int, Window]:
        found = self._books.windows(at, lanes)

        def lanes_awaited(ask: bool) -> list[int]:
            if ask:
                found.update(self._ask("windows", at, [n for n in lanes if n not in found]))
            return [lane for lane in lanes if lane not in found]

        self._wait(lanes_awaited, f"where the stream stands at step {at.step}")
        return found

    def close(self) -> None:
        self._link = None

    def _wait(self, lanes_awaited: Callable[[bool], list[int]], question: str) -> None:
        if not lanes_awaited(False):
            return
        if not self._spec.coordinator:
            raise RaydlError(f"This shard no longer knows {question}.")
        started, lanes = time.monotonic(), lanes_awaited(True)

        def is_known(_: float) -> bool:
            nonlocal lanes
            if lanes:
                time.sleep(min(0.001 + (time.monotonic() - started) / 10, 0.2))
                lanes = lanes_awaited(True)
            return not lanes

        timeout = self._spec.readers.timeout
        waiting.until(is_known, timeout, lambda: self._explain(lanes, question))

    def _explain(self, lanes: list[int], question: str) -> str:
        own, world = self._spec.part, self._spec.world_size
        parts = (
            Slice(r * own.count // world, own.count, own.batch_size, own.slicing, "pad")
            for r in range(world)
        )
        held = (
            lanes_of(part.positions(own.batch_size), own.batch_size, own.lanes) for part in parts
        )
        ranks = [rank for rank, theirs in enumerate(held) if set(theirs.tolist()) & set(lanes)]
        return (
            f"rank {self._spec.rank} to hear from rank {arguments.listed(ranks)} "
            f"{question}. The ranks of a stream must all be running, and iterate together."
        )

    def _ask(self, *question: Any) -> Any:
        link = self._connected()
        return link.answer(link.ask(*question))

    def _connected(self) -> Any:
        if self._link is None or self._link.session != ray_session():
            self._link = link_for(self._spec)
            threading.Thread(
                target=_keep_informed,
                args=(weakref.ref(self), id(self._link)),
                name="raydl-stream",
                daemon=True,
            ).start()
        return self._link


def link_for(spec: ShardSpec) -> Any:
    from raydl.runtime.coordinator import link_to

    assert spec.coordinator
    books = Books(spec.part.batch_size, spec.part.lanes)
    return link_to(spec.coordinator, books, spec.readers.timeout, "the other ranks' lanes")


def _keep_informed(owner: Callable[[], Exchange | None], link: int) -> None:
    """Tell a new coordinator everything again, even while this rank is busy or blocked."""
    known = None
    while (exchange := owner()) and id(exchange._link) == link:
        try:
            if exchange._link.session != ray_session():
                return
            if known != (identity := exchange._ask("identity")):
                for epoch, facts in exchange._books.facts().items():
                    exchange._ask("add", epoch, facts)
                known = identity
        except Exception:  # Closed meanwhile, or the rank itself will meet the same trouble.
            pass
        del exchange
        time.sleep(_HEARTBEAT_SECONDS)
