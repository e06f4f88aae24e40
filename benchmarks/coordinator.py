"""One coordinator serves 1,024 simulated shards, each taking 10 steps a second.

Each shard fetches its indices just as a real one does, with the default look-ahead, but reads no
samples. All of them run in this one process.
"""

import pickle
import time
import uuid
from collections import Counter
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import psutil

import raydl
from benchmarks.settings import Settings
from raydl.order.base import Rank
from raydl.order.planner import PlannedRows
from raydl.order.step_rows import StepRows
from raydl.runtime.link import CoordinatorLink
from testbed.kills import actor_pids

ROWS_A_SHARD = 32
STEPS_A_SECOND = 10
SAMPLES = 3_000_000  # An epoch of the largest run ends within ten seconds.


class CountingLink(CoordinatorLink):
    seen: ClassVar[Counter[str]] = Counter()

    def ask(self, *message: object) -> Any:
        question = super().ask(*message)

        def get() -> PlannedRows:
            self.seen["waits"] += not question.is_ready()
            planned = question.get()
            moved = len(pickle.dumps((message, planned), protocol=5))
            self.seen.update(calls=1, indices=len(planned.indices), bytes=moved)
            return planned

        return SimpleNamespace(is_ready=question.is_ready, get=get)


def simulate(world: int, seconds: float) -> None:
    loader = raydl.Loader(range(SAMPLES), global_batch_size=ROWS_A_SHARD * world)
    order = loader._order
    link = CountingLink(f"coordinator-{uuid.uuid4().hex}", order.shared_state, timeout=300)
    parts = enumerate(loader._slices(world))
    shards = [order.dispatcher(Rank(rank, world, part), link, 300) for rank, part in parts]
    look_ahead = 8 * (raydl.Readers().prefetch + 1)  # That of the most readers a shard gets.
    ahead: list[list[StepRows]] = [[] for _ in shards]

    def step() -> list[StepRows]:
        for shard, own in zip(shards, ahead, strict=True):
            while len(own) <= look_ahead and (requests := shard.requests(1, needed=not own)):
                own.append(requests.by_reader[0].rows)
        return [own.pop(0) for own in ahead]

    before = set(actor_pids("Coordinator"))
    for shard, rows in zip(shards, step(), strict=True):
        shard.confirm(rows.at(0), {0: rows})  # From its first batch on, it asks the coordinator.
    link.connect().ask("num_steps", 0, loader._slices(world)[0]).get()  # It has started.
    (pid,) = set(actor_pids("Coordinator")) - before or before
    coordinator = psutil.Process(pid)
    CountingLink.seen.clear()
    cpu, started = sum(coordinator.cpu_times()[:2]), time.perf_counter()
    steps = 0
    # Indices are fetched many steps at a time, so a short run may have to wait for a fetch.
    while steps < seconds * STEPS_A_SECOND or not CountingLink.seen["calls"]:
        due = started + steps / STEPS_A_SECOND
        time.sleep(max(due - time.perf_counter(), 0))
        last, steps = step(), steps + 1
    elapsed = max(time.perf_counter() - started, steps / STEPS_A_SECOND)
    busy = (sum(coordinator.cpu_times()[:2]) - cpu) / elapsed

    epoch, number = last[0].at(0)
    assert np.array_equal(np.concatenate([own.indices for own in last]), loader.plan(epoch)[number])
    rate, seen = steps / elapsed, CountingLink.seen
    print(
        f"{world:6,} shards: {rate:.2f} steps a second for {elapsed:.0f} s, with "
        f"{seen['waits']} waits for indices; coordinator {busy:.0%} of a core; "
        f"{seen['bytes'] / seen['indices']:.1f} bytes an index, "
        f"{seen['indices'] // seen['calls']:,} indices a call",
        flush=True,
    )


def load(settings: Settings) -> None:
    print("\nThe coordinator")
    for world, intervals in [(128, 2), (512, 2), (1024, 12)]:
        simulate(world, intervals * settings.seconds)
