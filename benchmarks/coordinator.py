"""One coordinator serves 1,024 simulated shards, each taking 10 steps a second for a minute.

Each shard fetches its indices just as a real one does, with the default look-ahead, but reads no
samples. All of them run in this one process.
"""

import argparse
import pickle
import time
import uuid
from collections import Counter
from typing import Any, ClassVar

import numpy as np
import psutil

import raydl
from benchmarks.harness import start_ray
from raydl.order.plan import Position
from raydl.order.planner import Deal
from raydl.runtime.coordinator import CoordinatedTickets
from testbed.kills import actor_pids

ROWS_A_SHARD = 32
STEPS_A_SECOND = 10
SAMPLES = 14_000_000  # An epoch of the largest run ends within the minute.


class Shard(CoordinatedTickets):
    seen: ClassVar[Counter[str]] = Counter()

    def _deal(self, needed: bool) -> Deal | None:
        self.seen["waits"] += needed and not self._question.is_answered()
        deal = super()._deal(needed)
        if deal is not None:
            moved = len(pickle.dumps((self._question.arguments, deal), protocol=5))
            self.seen.update(calls=1, indices=len(deal.indices), bytes=moved)
        return deal


def simulate(world: int, seconds: int) -> None:
    loader = raydl.Loader(range(SAMPLES), global_batch_size=ROWS_A_SHARD * world)
    name = f"coordinator-{uuid.uuid4().hex}"
    shards = [
        Shard(loader._assign(part, rank, world, 1, name), name)
        for rank, part in enumerate(loader._slices(world))
    ]
    look_ahead = 8 * (raydl.Readers().prefetch + 1)  # That of the most readers a shard gets.
    ahead: list[list[Any]] = [[] for _ in shards]

    def step() -> list[Any]:
        for shard, own in zip(shards, ahead, strict=True):
            while len(own) <= look_ahead and (tickets := shard.take(1, needed=not own)):
                own += tickets
        return [own.pop(0) for own in ahead]

    before = set(actor_pids("Coordinator"))
    for shard in shards:
        shard.seek(Position(0, 0), shard._part)
    step()
    (pid,) = set(actor_pids("Coordinator")) - before or before
    coordinator = psutil.Process(pid)
    Shard.seen.clear()
    cpu, started = sum(coordinator.cpu_times()[:2]), time.perf_counter()
    for number in range(seconds * STEPS_A_SECOND):
        due = started + number / STEPS_A_SECOND
        time.sleep(max(due - time.perf_counter(), 0))
        tickets = step()
    elapsed = max(time.perf_counter() - started, seconds)
    busy = (sum(coordinator.cpu_times()[:2]) - cpu) / elapsed

    epoch, number = tickets[0].at
    assert np.array_equal(np.concatenate([t.indices for t in tickets]), loader.plan(epoch)[number])
    rate, seen = seconds * STEPS_A_SECOND / elapsed, Shard.seen
    print(
        f"{world:6,} shards: {rate:.2f} steps a second for {seconds} s, with "
        f"{seen['waits']} waits for indices; coordinator {busy:.0%} of a core; "
        f"{seen['bytes'] / seen['indices']:.1f} bytes an index, "
        f"{seen['indices'] // seen['calls']:,} indices a call",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of the largest run")
    seconds = parser.parse_args().seconds
    start_ray()
    for world in (128, 512):
        simulate(world, seconds // 4)
    simulate(1024, seconds)


if __name__ == "__main__":
    main()
