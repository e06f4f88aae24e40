import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import samplers, sources
from testbed.writers import write_parquet
from tests.helpers.streams import (
    document,
    numbers,
    side_by_side,
    split,
    write_documents,
    write_numbers,
)
from tests.helpers.support import loader, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
TABLE = sources.Table({"n": np.arange(101)})
LEGS = st.lists(st.tuples(st.integers(4, 19), st.integers(1, 2)), min_size=1, max_size=2)


def in_legs(build, legs, last_size):
    """The batches of one epoch, run for some steps at each batch size."""
    batches, state = [], None
    for size, steps in [*legs, (last_size, None)]:
        made = build(size)
        if state:
            made.load_state_dict(json.loads(json.dumps(state)), rebatch=True)
        batches += itertools.islice(made, steps)
        state = made.state_dict()
    assert (state["epoch"], state["step"]) == (1, 0) and "rebatched" not in state
    return batches, made


@given(
    legs=LEGS,
    size=st.integers(1, 30),
    sampler=st.sampled_from(
        [
            samplers.Shuffled(),
            samplers.Weighted(np.arange(101)),
            samplers.Balanced(np.arange(101) % 3),
            torch.utils.data.RandomSampler(range(101)),
        ]
    ),
)
def test_the_samples_come_in_the_same_order(legs, size, sampler):
    build = lambda size: loader(TABLE, size, sampler=sampler)  # noqa: E731
    batches, made = in_legs(build, legs, size)
    whole = build(size)
    assert numbers(batches) == numbers(whole)
    assert {len(batch["n"]) for batch in batches[sum(steps for _, steps in legs) : -1]} <= {size}
    assert numbers(made) == numbers(whole)


@pytest.fixture(scope="module")
def with_lanes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    write_parquet(folder / "a.parquet", {"n": range(200)}, row_group_size=7)
    stream = sources.Stream(write_numbers(folder / "b", [9, 16] * 8), shuffle_buffer=40)
    return [sources.Parquet(folder / "a.parquet"), stream, sources.Mix([stream])]


@given(legs=LEGS, size=st.integers(4, 30), which=st.integers(0, 2))
def test_with_lanes_nothing_is_skipped_or_repeated(with_lanes, legs, size, which):
    build = lambda size: loader(with_lanes[which], size)  # noqa: E731
    batches, made = in_legs(build, legs, size)
    assert sorted(numbers(batches)) == list(range(200))
    fresh = build(size)
    fresh.set_epoch(1)
    assert numbers(made) == numbers(fresh)


@pytest.mark.parametrize("which", range(3))
def test_a_rebatched_epoch_obeys_the_one_rule(with_lanes, which):
    before = loader(with_lanes[which], 2)  # With fewer lanes than the later batch size has.
    list(itertools.islice(before, 43))

    def rebatched():
        made = loader(with_lanes[which], 16)
        made.load_state_dict(before.state_dict(), rebatch=True)
        return made

    raydl.testing.check(rebatched, steps=11, worlds=(4, 3, 8), resume_at=range(1, 11))


def test_each_rank_stays_on_its_own_row_groups(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"n": range(1600)}, row_group_size=100)
    source = sources.Parquet(tmp_path)
    before = loader(source, 24)
    next(iter(before))
    groups = []
    for shard in shards(loader(source, 16), 2):
        shard.load_state_dict(before.state_dict(), rebatch=True)
        groups.append({n // 100 for n in numbers(itertools.islice(shard, 90))})
    assert not groups[0] & groups[1]


def test_a_packed_mix_goes_on_with_more_workers_and_a_larger_batch(cluster, tmp_path):
    given = [document(number, number % 23) for number in range(1, 400)]
    stream = sources.Stream(write_documents(tmp_path, given, 16), shuffle_buffer=64)
    packed = sources.Pack(sources.Mix([stream]), 32)
    whole = side_by_side([loader(packed, 8).iterator()])
    with loader(packed, 12) as made:
        ranks = split(made, 3)
        for shard in ranks:
            shard.load_state_dict(whole[4][1], rebatch=True)
        rest = side_by_side(ranks)
    assert len(rest[0][0]) == 12
    assert sorted(row for rows, _ in rest for row in rows) == sorted(
        row for rows, _ in whole[5:] for row in rows
    )


def test_the_coordinator_plans_it_and_a_new_start_forgets_it(cluster):
    before = loader(TABLE, 10, sampler=samplers.Cycle(range(101), 500))
    first = numbers(itertools.islice(before, 3))
    state, whole = (
        before.state_dict(),
        numbers(loader(TABLE, 7, sampler=samplers.Cycle(range(101), 500))),
    )
    with loader(TABLE, 7, sampler=samplers.Cycle(range(101), 500)) as made:
        (shard,) = made.streaming_split(1)
        shard.load_state_dict(state, rebatch=True)
        assert (shard.step, len(shard)) == (5, 73)
        assert first + numbers(shard) == whole
        shard.set_epoch(0)
        assert len(shard) == 72 and [len(batch["n"]) for batch in shard] == [7] * 71 + [3]


class Own(samplers.Sampler):
    def num_steps(self, epoch):
        return 5

    def batch(self, epoch, step):
        return [step]


@pytest.mark.parametrize(
    ("sampler", "reason"),
    [
        (samplers.Domains([50, 51]), "Domains divides each batch"),
        (samplers.Sequences([10] * 9 + [11]), "Sequences plays one sequence"),
        (samplers.Bucketed(np.arange(101)), "Bucketed groups samples"),
        (samplers.Repeated(), "Repeated puts the copies"),
        (Own(), "Own chooses whole batches"),
        (torch.utils.data.BatchSampler(range(101), 4, False), "BatchSampler makes whole batches"),
    ],
)
def test_a_sampler_whose_batches_mean_something_refuses_within_an_epoch(sampler, reason):
    before, after = loader(TABLE, 4, sampler=sampler), loader(TABLE, 8, sampler=sampler)
    after.load_state_dict(before.state_dict(), rebatch=True)
    next(iter(before))
    with pytest.raises(raydl.StateMismatchError, match=f"=4 to 8: {reason}"):
        after.load_state_dict(before.state_dict(), rebatch=True)
    with pytest.warns(raydl.RaydlWarning, match="Epoch 0 starts again"):
        after.load_state_dict(before.state_dict(), strict=False, rebatch=True)


def test_all_else_must_still_match(with_lanes):
    before = loader(with_lanes[1], 8)
    next(iter(before))
    for made, options, message in [
        (loader(with_lanes[1], 16), {}, "pass rebatch=True"),
        (
            loader(with_lanes[1], 16, seed=1),
            {"rebatch": True},
            "different run: seed was 0 and is now 1\\. ",
        ),
        (loader(with_lanes[1], 2), {"rebatch": True}, "each of its 4 lanes needs a row"),
    ]:
        with pytest.raises(raydl.StateMismatchError, match=message):
            made.load_state_dict(before.state_dict(), **options)
