"""The ranks of a stream at seeded paces, with a fake coordinator or store, and a fake clock."""

import random
from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist

import raydl
from raydl.core import process_group
from raydl.streams.sync import board, peers, progress_sync
from raydl.streams.sync.scout import Scout
from tests.helpers.streams import split, stream, write_numbers
from tests.helpers.support import join, loader, rows, run_on, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
COUNTS = [30, 3, 17, 9, 0, 12, 25, 6]


@pytest.fixture(params=["coordinator", "store", "none"])
def ranks_of(request, monkeypatch, policy):
    """Makes a loader's shards, which talk in one of three ways."""
    if request.param == "store":
        store = dist.HashStore()
        monkeypatch.setattr(process_group, "store_for", lambda ranks: store)
        monkeypatch.setattr(peers, "_boards_opened", Counter())
    if request.param != "none" and policy != "drop":  # There, the last state needs unread rows.
        monkeypatch.setattr(Scout, "read_towards", None)
        monkeypatch.setattr(progress_sync, "_PATIENCE", 60)  # Each kill may cost a rank a second.
    return split if request.param == "coordinator" else shards


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_at_any_pace_agree_on_every_step_and_state(world, tmp_path, ranks_of, policy, seed):
    files = write_numbers(tmp_path, COUNTS)
    chance = world.chance = random.Random(seed)

    def build(per_shard):
        loading = {"last_batch": policy, "readers": raydl.Readers(per_shard=per_shard)}
        return stream(files, 8, loading, lanes=4, shuffle_buffer=24)

    expected = run_on([build(0).iterator()], 30)
    start = chance.randrange(1, 10) if seed else 0

    def run(shard):
        if start:
            shard.load_state_dict(expected[start - 1][1])
        taken = []
        while True:
            for batch in shard:
                while chance.random() < 0.6:
                    world.switch_ranks()
                if chance.random() < 0.1:
                    world.kill_coordinators()
                if chance.random() < 0.1 and world.readers():
                    chance.choice(world.readers()).kill()
                # Without a state, which makes it wait, a rank may get far ahead.
                state = shard.state_dict() if chance.random() < 0.4 else None
                taken.append(((batch.epoch, batch.step), rows(batch), state))
                if start + len(taken) == len(expected):
                    return taken

    with build(seed) as made:
        ranks = ranks_of(made, 2 + seed)
        taken = world.run_ranks([partial(run, shard) for shard in ranks])
    for by_rank, (batch, state) in zip(zip(*taken, strict=True), expected[start:], strict=True):
        positions, parts, states = zip(*by_rank, strict=True)
        assert (*{*positions}, join(parts)) == (batch[:2], batch[2])
        assert all(each in (None, state) for each in states)


def test_an_absent_rank_blocks_no_other_but_a_state_names_it(world, tmp_path):
    with loader(range(2000), 4) as made:
        assert len(list(made.streaming_split(2)[1])) == 500
    files = write_numbers(tmp_path, [800, 800])
    with stream(files, 4, lanes=2) as made:
        began = world.now
        assert len(list(split(made, 2)[0])) == 400 and world.now - began < 10
    with stream(files, 4, lanes=2, repeat=True) as made:
        first = split(made, 2)[0]
        next(iter(first))
        with (
            pytest.warns(raydl.RaydlWarning),
            pytest.raises(TimeoutError, match="hear from rank 1 where"),
        ):
            first.state_dict()


def test_a_rank_that_does_nothing_informs_each_new_coordinator(world, tmp_path):
    with stream(write_numbers(tmp_path, [9, 9]), lanes=2, repeat=True) as made:
        first, second = split(made, 2)
        next(iter(first)), next(iter(second))
        state = first.state_dict()
        for _ in range(2):
            world.kill_coordinators()
            began = world.now
            assert first.state_dict() == state and world.now - began < 2
        assert world.coordinators_started == 3


def test_a_rank_reads_the_other_lanes_itself_once_the_store_has_gone(world, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Connection reset by peer")

    monkeypatch.setattr(process_group, "store_for", lambda ranks: dist.HashStore())
    monkeypatch.setattr(board.Board, "totals", fail)
    files = write_numbers(tmp_path, [2, 8])
    assert [len(list(rank)) for rank in shards(stream(files, lanes=2), 2)] == [3, 3]
