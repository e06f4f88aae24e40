import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import samplers
from tests.helpers.support import global_batches, loader, shards
from tests.samplers.test_samplers import plan

COUNT = 20_000
USUAL = {
    "instructions": lambda rng: rng.lognormal(5.3, 0.9, COUNT).clip(1, 2048).astype(int),
    "uniform": lambda rng: rng.integers(1, 512, COUNT),
    "short": lambda rng: rng.geometric(0.1, COUNT),
    "seconds": lambda rng: rng.gamma(4, 3, COUNT).clip(0.5, 35),
    "aspect ratios": lambda rng: rng.choice([4 / 3, 3 / 4, 1.5, 2 / 3, 1, 1.34], COUNT),
}


@given(
    st.lists(st.integers(0, 50) | st.floats(0, 50), min_size=1, max_size=200),
    st.integers(1, 20),
    st.none() | st.integers(50, 300) | st.floats(50, 300),
)
def test_every_sample_once_within_the_limits_in_equal_steps(lengths, batch_size, max_tokens):
    sampler, lengths = samplers.Bucketed(lengths, max_tokens), np.array(lengths)
    plans = [plan(sampler, len(lengths), batch_size, epoch) for epoch in range(3)]
    for steps in plans:
        batches = list(steps)
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
        assert len(batches) == len(plans[0])
        if max_tokens is None:
            assert all(len(batch) == batch_size for batch in batches[:-1])
        else:
            assert all(lengths[batch].max() * len(batch) <= max_tokens for batch in batches)
    assert plans[0][-1].tolist() == list(plans[0])[-1].tolist()


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("name", USUAL)
def test_little_padding_and_other_batches_each_epoch(name, has_budget):
    lengths = USUAL[name](np.random.default_rng(0))
    budget = 32 * lengths.max() if has_budget else None
    sampler = samplers.Bucketed(lengths, budget)
    first, second = (list(plan(sampler, COUNT, 4096 if budget else 32, e)) for e in range(2))
    longest = np.array([lengths[batch].max() for batch in first])
    padded = longest @ list(map(len, first))
    assert lengths.sum() > 0.95 * padded
    assert not budget or padded > 0.9 * budget * len(first)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 50
    assert abs(np.corrcoef(longest, np.arange(len(first)))[0, 1]) < 0.35


def test_lengths_far_apart_still_change_batches():
    sampler = samplers.Bucketed(2.0 ** np.arange(32))
    assert len({frozenset(map(frozenset, plan(sampler, 32, 4, e))) for e in range(5)}) == 5


def test_drop_takes_samples_of_any_length():
    sampler, left_out = samplers.Bucketed(range(100)), set()
    for epoch in range(40):
        kept = np.concatenate(list(plan(sampler, 100, 16, epoch, last_batch="drop")))
        assert len(set(kept)) == 96
        left_out |= set(range(100)) - set(kept)
    assert {index // 20 for index in left_out} == set(range(5))


def test_a_budget_leaves_no_short_batch_to_drop_or_pad():
    sampler = samplers.Bucketed([10] * 81, max_tokens=100)
    made = loader(range(81), 32, sampler=sampler, last_batch="drop")
    assert len(made) == 9 and sorted(len(batch["item"]) for batch in made) == [5, 6] + [10] * 7
    with pytest.raises(ValueError, match="beyond max_tokens"):
        loader(range(81), 32, sampler=sampler, last_batch="pad")


def test_ranks_keep_in_step_where_a_batch_has_fewer_rows():
    made = loader(range(24), 8, sampler=samplers.Bucketed([5] * 20 + [40] * 4, max_tokens=80))
    with pytest.warns(raydl.RaydlWarning, match="smaller than the world of 4.*takes 160"):
        made.shard(0, 4)
    assert [len(list(shard)) for shard in shards(made, 4)] == [len(made)] * 4
    seen = [[row[0] for row in step[2]] for step in global_batches(shards(made, 4))]
    assert seen == [batch.tolist() for batch in made.plan()]


def test_an_epoch_s_order_does_not_travel():
    sampler = samplers.Bucketed(range(1000))
    before, first = len(pickle.dumps(sampler)), plan(sampler, 1000, 8)[0].tolist()
    assert len(pickle.dumps(sampler)) == before
    assert plan(pickle.loads(pickle.dumps(sampler)), 1000, 8)[0].tolist() == first
