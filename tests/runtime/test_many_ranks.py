"""What lets a job have thousands of ranks: shared answers, relays, and plans of one slice."""

import itertools
import os
import random
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

import raydl
from raydl import samplers
from raydl.order.slicing import Slice
from raydl.runtime import link
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.sync import board, peers, progress_sync
from raydl.streams.sync.scout import Scout
from testbed.kills import actor_pids
from tests.helpers.streams import side_by_side, split, stream, write_numbers
from tests.helpers.support import global_batches, loader, rows, run_on, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
COUNTS = [30, 3, 17, 9, 0, 12, 25, 6]


class CountingStore:
    def __init__(self):
        self.store = dist.HashStore()
        self.calls = 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


def boards_of(store, count):
    parts = (Slice(rank, count, count, "contiguous", "partial") for rank in range(count))
    return [board.Board(store, part) for part in parts]


def window(lane, number):
    return LaneCursor.one(10 * number, 10, first=(lane, number), note=[str(number)])


def test_few_calls_to_the_store_answer_for_a_thousand_lanes():
    chance = random.Random(0)
    lanes = Lanes(1, 1024, 1024, order_version=2)
    store = CountingStore()
    boards = boards_of(store, 1024)
    counts = [40 if lane % 100 == 0 else chance.randint(1, 3) for lane in range(1024)]
    for lane, own in enumerate(boards):
        own.post(lanes._replace(epoch=0), {lane: [window(-1, 0), LaneCursor.end(10)]})
        for number in range(counts[lane]):
            own.post(lanes, {lane: [window(lane, number)]})
    boards[5].post(lanes, {5: [LaneCursor.end(10 * counts[5])]})
    wanted = {lane: chance.randrange(10 * count) for lane, count in enumerate(counts)}

    for own, most_calls in [(boards[0], 20), (boards[1], 4)]:
        store.calls = 0
        found = own.windows(lanes, wanted, list(wanted))
        totals = own.totals(lanes, is_enough=len)
        assert found == {lane: window(lane, row // 10) for lane, row in wanted.items()}
        assert (totals // 2).tolist() == [10 * count for count in counts]
        assert np.flatnonzero(totals % 2).tolist() == [5]
        assert store.calls <= most_calls
    assert boards[2].windows(lanes, {5: 999, 6: 999}, [5, 6]) == {5: LaneCursor.end(10 * counts[5])}


def test_the_store_does_not_grow_and_outlasts_a_rank_that_dies_in_its_turn(monkeypatch):
    lanes = Lanes(0, 2, 2, order_version=2)
    store = dist.HashStore()
    first, second = boards_of(store, 2)
    keys = []
    for number in range(1200):
        first.post(lanes, {0: [window(0, number)]})
        keys.append(store.num_keys())
    assert keys[600] == keys[-1]
    assert second.windows(lanes, {0: 8000}, [0]) == {0: window(0, 800)}
    assert second.windows(lanes, {0: 10}, [0]) == {}

    monkeypatch.setattr(board, "_SECONDS_A_TURN", -1)
    monkeypatch.setattr(first, "_gather_totals", lambda lanes: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        first.totals(lanes, is_enough=len)
    assert [second.totals(lanes, is_enough=len).tolist() for _ in range(2)] == [[], [24_000]]


@pytest.fixture
def in_a_larger_job(monkeypatch):
    dist.init_process_group("fake", rank=0, world_size=16, store=dist.HashStore())
    monkeypatch.setattr(peers, "_boards_opened", Counter())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("repeat", [False, True])
def test_pipelines_that_each_have_their_own_ranks(
    world, tmp_path, monkeypatch, in_a_larger_job, repeat
):
    files = write_numbers(tmp_path, [count + 1 for count in COUNTS])

    def build(lowest):
        keep = lambda row: row if row["n"] >= lowest else None  # noqa: E731
        return stream(files, 8, lanes=4, shuffle_buffer=24, repeat=repeat, preprocess=keep)

    def run(shard):
        peers._boards_opened.clear()  # As in a process of its own.
        states = []
        for _ in itertools.islice(shard, 10):
            world.switch_ranks()
            states.append(shard.state_dict())
        return states

    lowests = [0, 0, 9]
    expected = {each: run(build(each).iterator()) for each in lowests}
    monkeypatch.setattr(Scout, "read_towards", None)
    ranks = [(each, shard) for each in lowests for shard in shards(build(each), 2)]
    states = world.run_ranks([partial(run, shard) for _, shard in ranks])
    assert states == [expected[each] for each, _ in ranks]


def test_a_shard_whose_other_ranks_do_not_exist_still_saves(world, tmp_path, in_a_larger_job):
    build = partial(stream, write_numbers(tmp_path, [9, 9]), lanes=2, repeat=True)
    ((_, expected),) = run_on([build().iterator()], 1)
    shard = build().shard(1, 2)
    next(iter(shard))
    assert shard.state_dict() == expected


def test_reading_for_ranks_that_cannot_be_heard_is_never_silent(tmp_path, monkeypatch):
    made = stream(write_numbers(tmp_path, [50] * 16), 16, lanes=16, repeat=True)

    def state_of(world_size):
        shard = made.shard(0, world_size)
        next(iter(shard))
        return shard.state_dict()

    expected = state_of(1)
    assert state_of(16) == expected
    monkeypatch.setattr(progress_sync, "_WORK_OF_A_CHEAP_STATE", 1000)
    with pytest.raises(raydl.RaydlError, match=r"other 15 ranks.*init_process_group"):
        state_of(16)
    monkeypatch.setattr(progress_sync, "_WORK_WITHOUT_A_WARNING", 1000)
    with pytest.warns(raydl.RaydlWarning, match="reads their data too"):
        assert state_of(8) == expected


@pytest.mark.parametrize("slicing", ["contiguous", "strided"])
@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
@pytest.mark.parametrize("size", [131, 520])
def test_many_shards_plan_for_themselves(world, size, policy, slicing):
    made = loader(range(size), 130, last_batch=policy, slicing=slicing)
    batches = list(global_batches(made.streaming_split(65), slicing))
    assert [[row[0] for row in each[2]] for each in batches] == [*map(list, made.plan())]
    assert not world.coordinators_started


@pytest.mark.parametrize(
    "sampler",
    [
        samplers.Weighted(range(400)),
        samplers.Subset(range(7, 390)),
        samplers.Cycle(range(30), num_samples=300),
        samplers.Repeated(3),
    ],
)
def test_a_slice_that_is_planned_alone_is_that_of_the_whole_plan(sampler):
    made = loader(range(400), 24, sampler=sampler, slicing="strided")
    ranks = shards(made, 3)
    for epoch in range(2):
        taken = [[row[0] for row in each[2]] for each in global_batches(ranks, "strided")]
        assert taken == [*map(list, made.plan(epoch))]


def test_relays_plan_for_their_shards_and_are_replaced(world, monkeypatch):
    monkeypatch.setattr(link, "_MOST_SHARDS_WITHOUT_RELAYS", 2)
    monkeypatch.setattr(link, "CALLERS_AN_ACTOR", 2)
    made = loader(range(50), 10, sampler=samplers.Balanced([0, 1] * 25), replicas=2)
    ranks = made.streaming_split(10)
    for epoch in range(2):
        by_rank = [[batch.indices.tolist() for batch in shard] for shard in ranks]
        assert by_rank[::2] == by_rank[1::2]
        assert np.hstack(by_rank[::2]).tolist() == [*map(list, made.plan(epoch))]
        assert epoch or len(world.coordinators) == 1 + 2 + 3 + 5
        world.kill_coordinators()


def test_relays_carry_a_stream_s_progress_and_are_replaced(cluster, tmp_path, monkeypatch):
    files = write_numbers(tmp_path, COUNTS)
    build = partial(stream, files, 8, lanes=4, shuffle_buffer=24)
    whole = build()
    expected = [(rows(batch), whole.state_dict()) for batch in whole]
    monkeypatch.setattr(link, "_MOST_SHARDS_WITHOUT_RELAYS", 2)
    monkeypatch.setattr(link, "CALLERS_AN_ACTOR", 2)
    monkeypatch.setattr(progress_sync, "_PATIENCE", 120)
    monkeypatch.setattr(Scout, "read_towards", None)
    before = set(actor_pids("Coordinator"))
    with build() as made:
        ranks = split(made, 4)
        assert side_by_side(ranks, steps=5) == expected[:5]
        actors = set(actor_pids("Coordinator")) - before
        assert len(actors) == 1 + 2
        for pid in actors:
            os.kill(pid, signal.SIGKILL)
        assert side_by_side(ranks, state=expected[4][1]) == expected[5:]
