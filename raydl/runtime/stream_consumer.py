"""A consumer whose position includes where every lane stands."""

from typing import Any

from raydl.errors import ArgumentTypeError, StateMismatchError
from raydl.order import state
from raydl.order.plan import Position
from raydl.order.progress import Place, Window
from raydl.order.slicing import Slice
from raydl.runtime.consumer import Consumer
from raydl.runtime.exchange import Exchange
from raydl.runtime.prefetcher import Feed
from raydl.runtime.spec import ShardSpec
from raydl.runtime.stream_feed import StreamFeed


class StreamConsumer(Consumer):
    def __init__(self, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._exchange = Exchange(spec)
        self._loaded: Position | None = None

    def num_steps(self, drop_last: bool = False) -> int:
        raise ArgumentTypeError("A stream has no len(): its length is found only by reading it.")

    def is_endless(self, epoch: int) -> bool:
        return bool(self.spec.pipeline.source._repeat)

    def state_dict(self, after: Any = None) -> dict[str, Any]:
        at = self.cursor.position if after is None else self._after(after)
        whole = self._latest_part.last_batch == "drop"
        if at.step and at != self._loaded and not self._exchange.has_step(at, whole):
            at = Position(at.epoch + 1, 0)
        lanes = list(range(self.spec.part.lanes if at.step else 0))
        windows = self._exchange.windows(at, lanes)
        # For each lane: its rows before the current window, and where that window begins.
        cursors = [[windows[lane].start, *(windows[lane].place or ())] for lane in lanes]
        return {**state.save(at, self._run), "lanes": cursors}

    def load_state_dict(self, saved: Any, strict: bool = True) -> None:
        at = state.load(saved, self._run, strict)
        widths = self._exchange.widths
        try:
            cursors = list(zip(saved["lanes"], widths, strict=True)) if at.step else []
            facts = {
                lane: [
                    Window(start, at.step * width - start + 1, Place(*place))
                    if place
                    else Window(start, 0, None)
                ]
                for lane, ((start, *place), width) in enumerate(cursors)
            }
        except (KeyError, TypeError, ValueError):
            raise StateMismatchError(
                f"The state lacks the cursors of {len(widths)} lanes."
            ) from None
        self._exchange.add(at.epoch, facts)
        self._loaded = at
        self.cursor.restore(at)

    def close(self) -> None:
        super().close()
        self._exchange.close()

    def _open_feed(self) -> Feed:
        return StreamFeed(self.spec, self._exchange)

    def _steps_in(self, epoch: int, part: Slice) -> None:
        return None
