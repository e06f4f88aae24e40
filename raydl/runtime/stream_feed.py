"""The feed of a stream, whose steps are found by reading."""

import itertools

import numpy as np

from raydl.errors import warn
from raydl.order.lanes import lanes_of
from raydl.order.plan import Position
from raydl.order.slicing import Slice
from raydl.runtime.exchange import Exchange
from raydl.runtime.prefetcher import Delivery, Feed, Group
from raydl.runtime.reader import Result
from raydl.runtime.spec import ShardSpec
from raydl.runtime.stream_reader import StreamRequest


class StreamFeed(Feed):
    def __init__(self, spec: ShardSpec, exchange: Exchange) -> None:
        super().__init__(spec)
        self._exchange = exchange
        self._part = part = spec.part
        positions = part.positions(part.batch_size)
        cuts = self.pool.cuts or [0, len(positions)]
        self._positions = [positions[start:stop] for start, stop in itertools.pairwise(cuts)]
        self._next_to_send = Position(0, 0)
        self._fresh = True
        self._warned = False

    def _seek(self, at: Position, part: Slice) -> None:
        self._next_to_send, self._part, self._fresh = at, part, True

    def _send_next(self, needed: bool) -> Group:
        at, part, count = self._next_to_send, self._part, self._steps_a_call
        calls = []
        for reader, positions in enumerate(self._positions):
            windows = None
            if self._fresh:
                lanes = np.unique(lanes_of(positions, part.batch_size, part.lanes)).tolist()
                windows = self._exchange.windows(at, lanes)
            request = StreamRequest(at, count, part, positions, windows)
            calls.append((self.pool.send(reader, request), range(count)))
        self._next_to_send, self._fresh = Position(at.epoch, at.step + count), False
        return Group([Position(at.epoch, at.step + n) for n in range(count)], list(calls))

    def _deliver(self, step: Position, results: dict[int, Result]) -> Delivery | None:
        self._exchange.add(
            step.epoch, {n: w for r in results.values() for n, w in (r.facts or {}).items()}
        )
        bad = [sample for result in results.values() for sample in result.bad]
        policy = self._part.last_batch
        if not self._exchange.has_step(step, whole=policy == "drop"):
            if policy == "drop" and not self._warned and self._exchange.leaves_rows(step):
                self._warned = True
                warn(
                    f'last_batch="drop" ends the stream after {step.step} steps, where its first '
                    'lane runs out. The rest is left out; "partial" and "pad" deliver every row.'
                )
            return None

        empty = [reader for reader, result in results.items() if result.ticket is None]
        if policy == "pad":
            results |= {
                reader: self._filler(step, reader, self._positions[reader]) for reader in empty
            }
        elif len(empty) == len(results):
            results[0] = self._filler(step, 0, self._positions[0][:1])
        filled = [result for result in results.values() if result.ticket]
        delivery = self._joined([result.ticket for result in filled if result.ticket], filled, bad)
        size = self._exchange.global_size(step, whole=policy == "drop")
        return delivery._replace(ticket=delivery.ticket._replace(global_size=size))

    def _filler(self, at: Position, reader: int, positions: np.ndarray) -> Result:
        call = self.pool.send(
            reader, StreamRequest(at, 1, self._part, positions, None, filler=True)
        )
        (result,) = self.pool.receive(call, lambda: self._describe(at)).results
        if isinstance(result, BaseException):
            raise result
        return result

    def _describe(self, step: Position) -> str:
        return (
            f"epoch {step.epoch}, step {step.step} of rank {self._spec.rank} (a large "
            "shuffle_buffer or a strict filter makes it slow)"
        )
