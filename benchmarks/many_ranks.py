"""Saving a stream's state on 1,024 simulated ranks, and what replicas save by sharing readers.

Two of the ranks are real shards. The others only tell what one reader of all lanes has found,
through a real TCP store, or through a real coordinator and the relays of those two.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import ray

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.settings import Settings
from raydl import sources
from raydl import transforms as T
from raydl.core import process_group
from raydl.order.base import Rank
from raydl.order.slicing import Slice
from raydl.runtime.link import link_to_coordinator
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.sync.board import Board
from raydl.streams.sync.peers import GroupPeers
from raydl.streams.sync.progress import Progress, StreamProgress
from testbed.writers import write_parquet

RANKS = 1024
ROWS_A_RANK = 4
SAVERS = 2
STEPS = 5
HERE = raydl.Readers(per_shard=0)


def write_documents(folder: Path, seed: int) -> Path:
    folder.mkdir()
    chance = np.random.default_rng(seed)
    for number in range(RANKS):
        offsets = np.cumsum([0, *chance.integers(20, 1000, 200)]).astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))
        write_parquet(folder / f"{number:04}.parquet", {"input_ids": tokens})
    return folder


@contextmanager
def tcp_store() -> Iterator[object]:
    """Stands in for a process group of which the ranks are a subgroup."""
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with mock.patch.object(process_group, "store_for", lambda ranks: store):
        yield store


Tell = Callable[[int, Lanes, Progress], None]  # Given the rank that tells it.


@contextmanager
def through_a_store(loader: raydl.Loader) -> Iterator[tuple[list[raydl.Shard], Tell]]:
    order = loader._order
    run = str(order.describe_run(order.batch_size))

    @cache
    def peers_of(rank: int) -> GroupPeers:
        own = Rank(rank, RANKS, loader._slice(rank, RANKS))
        return GroupPeers(own, StreamProgress(), run, order.probes)

    with tcp_store():
        savers = [loader.shard(rank, RANKS) for rank in range(SAVERS)]
        yield savers, lambda rank, *report: peers_of(rank).tell(*report)


@contextmanager
def through_ray(loader: raydl.Loader) -> Iterator[tuple[list[raydl.Shard], Tell]]:
    savers = loader.streaming_split(RANKS)[:SAVERS]
    coordinator = link_to_coordinator(savers[0]._consumer.spec)
    yield savers, lambda _, *report: coordinator.ask("add", *report).get()


def save(title: str, source: object, ranks_of: Callable) -> None:
    collate = None if isinstance(source, sources.Pack) else {"input_ids": raydl.collate.List()}
    size = ROWS_A_RANK * RANKS
    loader = raydl.Loader(source, global_batch_size=size, collate=collate, readers=HERE)
    with loader, ranks_of(loader) as (savers, tell):
        whole = loader.shard(0, 1)
        expected = [whole.state_dict() for _ in itertools.islice(whole, STEPS)]
        ((_, lanes, progress),) = whole._consumer._dispatcher._sync.own.as_messages()
        for lane in range(SAVERS, RANKS):
            for cursor in progress[lane]:
                tell(lane, lanes, {lane: [cursor]})
        whole._consumer.close()
        batches, *_ = [list(itertools.islice(shard, STEPS)) for shard in savers]
        for shard in savers:  # It meets the others.
            shard.state_dict()
        first = []
        later = []
        for batch, state in zip(batches[:-1], expected, strict=False):
            for shard in savers:
                started = time.perf_counter()
                saved = shard.state_dict(after=batch)
                (first if shard is savers[0] else later).append(time.perf_counter() - started)
                assert saved == state
    first_ms = 1e3 * statistics.median(first)
    later_ms = 1e3 * statistics.median(later)
    print(f"  {title:44} {first_ms:5.0f} ms for the first rank, {later_ms:3.0f} for a later one")


def steps_through_a_store() -> None:
    """Each rank of a finite stream posts a new window, and then asks how far all lanes reach."""
    lanes = Lanes(0, RANKS, RANKS, order_version=2)
    with tcp_store() as store:
        parts = [Slice(rank, RANKS, RANKS, "contiguous", "partial") for rank in range(RANKS)]
        boards = [Board(store, part) for part in parts]
        own = time.thread_time()
        everything = time.process_time()
        for step in range(STEPS):
            for lane, board in enumerate(boards):
                board.post(lanes, {lane: [LaneCursor.one(step, 1, first=(0, 3, step))]})
            for board in boards:
                totals = board.totals(lanes, lambda known: (known > 2 * step).sum() == RANKS)  # noqa: B023
                assert totals.min() == 2 * (step + 1)
        own = time.thread_time() - own
        in_the_store = time.process_time() - everything - own
    print(
        f"  A step of a finite stream takes {1e3 * own / STEPS / RANKS:.2f} ms of each rank's CPU "
        f"time, and {1e3 * in_the_store / STEPS:.0f} ms of the store's"
    )


def states(settings: Settings) -> None:
    print(f"\nSaving a state on {RANKS:,} simulated ranks and lanes")
    folders = [write_documents(settings.scratch / name, seed) for seed, name in enumerate("ab")]
    streams = [sources.Stream(each, shuffle_buffer=0, lanes=RANKS, repeat=True) for each in folders]
    packed_mix = sources.Pack(sources.Mix(streams, weights=[0.7, 0.3]), 2048)
    for way, ranks_of in [("a TCP store", through_a_store), ("Ray", through_ray)]:
        save(f"A stream, through {way}", streams[0], ranks_of)
        save(f"A pack of a mix, through {way}", packed_mix, ranks_of)
    steps_through_a_store()


@ray.remote(num_cpus=0)
class Replica:
    def __init__(self, shard: raydl.Shard, shares: bool) -> None:
        if not shares:
            shard._consumer.spec = replace(shard._consumer.spec, shared_as="")
        self._batches = itertools.chain.from_iterable(itertools.repeat(shard))

    def step(self) -> int:
        return len(next(self._batches).valid)


def replicas(settings: Settings) -> list[Comparison]:
    augment = [T.Decode(), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    loader = raydl.Loader(settings.photos, global_batch_size=64, transform=augment, replicas=2)

    def contender(shares: bool) -> Callable[[], float]:
        pair = [Replica.remote(shard, shares) for shard in loader.streaming_split(2)]

        def rate(seconds: float) -> float:
            started = time.perf_counter()
            images = 0
            while time.perf_counter() - started < seconds:
                images += ray.get([replica.step.remote() for replica in pair])[0]
            return images / (time.perf_counter() - started)

        def measure() -> float:
            rate(settings.seconds / 2)  # It uses up what was prefetched.
            return rate(2 * settings.seconds)

        rate(1e-3)
        return measure

    contenders = {"raydl": contender(shares=True), "Readers for each": contender(shares=False)}
    title = "Two replicas in lockstep"
    return [compare(title, contenders, "Readers for each", settings.few_rounds, "images a second")]
