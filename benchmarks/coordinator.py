"""What 10,000 shards at 10 steps a second cost the coordinator and its relays.

The shards are simulated. This process makes the calls that they would make, as fast as it can, to
the real coordinator and to one real relay of each level. A figure is the actor's CPU time over the
time in which those calls would have come. So it shows the load, but not the delays of a network.
"""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

import numpy as np
import psutil

import raydl
from benchmarks.settings import Settings
from raydl import samplers
from raydl.order.base import Message, Rank
from raydl.order.position import Position
from raydl.runtime.link import CALLERS_AN_ACTOR, HEARTBEAT, CoordinatorLink, links_towards
from raydl.runtime.spec import ShardSpec
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.sync.hub import INTERVAL
from raydl.streams.sync.progress import Progress
from testbed.kills import actor_pids

SHARDS = 10_000
SHARDS_AN_UPPER_RELAY = CALLERS_AN_ACTOR**2
LANES = 1024
ROWS_A_SHARD = 32
STEPS_A_SECOND = 10
SAMPLES = 1_000_000_000
SECONDS = 3  # Of a stream's simulated time.
QUESTIONS_A_STEP = 2  # A shard of a finite stream may have to ask again for the other lanes.


class Chunked(raydl.sources.Source):
    """It is shuffled as a large Parquet table would be."""

    chunks = (100_000,) * (SAMPLES // 100_000)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> int:
        return index


class Actor:
    """A coordinator or a relay, which this starts."""

    def __init__(self, link: CoordinatorLink) -> None:
        self.link = link
        before = set(actor_pids("Coordinator"))
        link.ask("__repr__").get()
        (pid,) = set(actor_pids("Coordinator")) - before
        self._process = psutil.Process(pid)

    def seconds_for(self, calls: Iterable[Message]) -> float:
        """Waits for each answer before the next call, so that Ray saves nothing by batching."""
        before = sum(self._process.cpu_times()[:2])
        for call in calls:
            self.link.ask(*call).get()
        return sum(self._process.cpu_times()[:2]) - before


def first_spec(loader: raydl.Loader) -> ShardSpec:
    rank = Rank(0, SHARDS, loader._slice(0, SHARDS))
    return loader._spec(rank, shards_on_node=8, coordinator=f"coordinator-{uuid.uuid4().hex}")


def show(title: str, shares: list[float]) -> None:
    coordinator, upper, lower = shares
    print(
        f"  {title:34} coordinator {coordinator:.0%} of a core; relays {upper:.0%} and {lower:.0%}"
    )


def callers_of_each_level() -> list[list[range]]:
    """Returns the shards behind each caller: of the coordinator, an upper relay and a lower one."""
    sizes = [SHARDS, SHARDS_AN_UPPER_RELAY, CALLERS_AN_ACTOR, 1]
    return [
        [range(first, min(first + width, shards)) for first in range(0, shards, width)]
        for shards, width in itertools.pairwise(sizes)
    ]


def planned_by_each_shard() -> None:
    loader = raydl.Loader(range(SAMPLES), global_batch_size=ROWS_A_SHARD * SHARDS)
    rank = first_spec(loader).rank
    assert not loader._order.uses_coordinator(rank.part)
    dispatcher = loader._order.dispatcher(rank, None, timeout=300)
    steps = 2000
    started = time.process_time()
    taken = [dispatcher.requests(1, needed=True) for _ in range(steps)]
    share = (time.process_time() - started) * STEPS_A_SECOND / steps
    assert np.array_equal(taken[7].by_reader[0].rows.indices, loader.plan()[7][:ROWS_A_SHARD])
    print(f"  {'Shuffled':34} no coordinator; each shard {share:.2%} of a core")


def planned_by_the_coordinator(sampler: samplers.Sampler, source: object) -> None:
    loader = raydl.Loader(source, global_batch_size=ROWS_A_SHARD * SHARDS, sampler=sampler)
    spec = first_spec(loader)
    part = spec.rank.part
    steps = loader._order.sampling().steps_per_page(SHARDS)
    seconds = steps / STEPS_A_SECOND
    actors = list(map(Actor, links_towards(spec)))
    start = Position(0, steps)
    shares = [
        actor.seconds_for(("plan_several", start, part, each) for each in callers) / seconds
        for actor, callers in zip(actors, callers_of_each_level(), strict=True)
    ]
    planned = actors[-1].link.ask("plan", start, part).get()
    assert np.array_equal(planned.indices[:ROWS_A_SHARD], loader.plan()[steps][:ROWS_A_SHARD])
    show(type(sampler).__name__, shares)


def stream(settings: Settings) -> None:
    """The worst case: a finite stream in which every lane has a new window at every step."""
    (settings.scratch / "rows.jsonl").write_text('{"n": 0}\n')
    source = raydl.sources.Stream(settings.scratch / "rows.jsonl", shuffle_buffer=0)
    spec = first_spec(raydl.Loader(source, global_batch_size=ROWS_A_SHARD * SHARDS))
    lanes = Lanes(0, ROWS_A_SHARD * SHARDS, LANES, order_version=2)
    width = lanes.batch_size // LANES

    def report(shard: int, step: int) -> Progress:
        cursor = LaneCursor.one(step * width, width, first=(0, 3, step * width))
        return {shard * LANES // SHARDS: [cursor]}

    def of_relays(callers: list[range]) -> Iterator[Message]:
        exchanges = round(SECONDS / INTERVAL)
        latest = -1
        for number in range(exchanges):
            step = number * SECONDS * STEPS_A_SECOND // exchanges
            for shards in callers:
                one_for_each_lane = shards[:: SHARDS // LANES] if step > latest else ()
                reports = [(lanes, report(shard, step)) for shard in one_for_each_lane]
                yield "exchange", reports, [lanes]
            latest = step
        yield from [(HEARTBEAT,)] * (len(callers) * SECONDS)

    def of_shards() -> Iterator[Message]:
        for step in range(SECONDS * STEPS_A_SECOND):
            for shard in range(CALLERS_AN_ACTOR):
                yield "add", lanes, report(shard, step)
                yield from [("totals", lanes)] * QUESTIONS_A_STEP
        yield from [(HEARTBEAT,)] * (CALLERS_AN_ACTOR * SECONDS)

    coordinator, upper, lower = map(Actor, links_towards(spec))
    of_all, of_an_upper_relay, _ = callers_of_each_level()
    in_lower = lower.seconds_for(of_shards())
    time.sleep(10 * INTERVAL)
    reached = np.frombuffer(coordinator.link.ask("totals", lanes).get(), np.int64)
    assert reached[0] // 2 == SECONDS * STEPS_A_SECOND * width  # It has come through both relays.
    in_upper = upper.seconds_for(of_relays(of_an_upper_relay))
    in_coordinator = coordinator.seconds_for(of_relays(of_all))
    show(
        "A finite stream of 1,024 lanes",
        [n / SECONDS for n in (in_coordinator, in_upper, in_lower)],
    )


def load(settings: Settings) -> None:
    print(
        f"\n{SHARDS:,} simulated shards of {ROWS_A_SHARD} rows, at {STEPS_A_SECOND} steps a second"
    )
    planned_by_each_shard()
    planned_by_the_coordinator(samplers.Blocks(), Chunked())
    stream(settings)
