"""Balanced slices hold the same global batches as any others, with about equal tokens a rank."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raydl import samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from raydl.order.slicing import Slice
from tests.helpers.support import AUGMENT, global_batches, loader, run_on, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
LENGTHS = np.random.default_rng(0).lognormal(6, 0.9, 4096).clip(16, 4096).round()


class ShuffledWithLengths(samplers.Shuffled):
    def __init__(self, lengths):
        self.lengths = lengths


class Backwards(samplers.Sampler):
    def __init__(self, inner):
        self.inner = inner

    def num_steps(self, epoch):
        return self.inner.num_steps(epoch)

    def batch(self, epoch, step):
        return self.inner.batch(epoch, self.num_steps(epoch) - 1 - step)


class ByLength(torch.utils.data.Sampler):
    def __init__(self, lengths):
        self.lengths = lengths.tolist()

    def __len__(self):
        return len(self.lengths)

    def __iter__(self):
        return iter(np.argsort(self.lengths).tolist())


def by_step(sampler, batch_size, world, slicing, lengths=LENGTHS, **options):
    source = sources.Table({"length": lengths, "number": np.arange(len(lengths))})
    made = loader(source, batch_size, sampler=sampler, slicing=slicing, **options)
    return list(zip(*shards(made, world), strict=True))


def tokens_of(steps):
    return np.array([[float(batch["length"].sum()) for batch in step] for step in steps])


@pytest.mark.parametrize(
    ("sampler", "batch_size"),
    [
        (ShuffledWithLengths(LENGTHS), 64),
        (samplers.Bucketed(LENGTHS), 64),
        (samplers.Bucketed(LENGTHS), 512),
        (samplers.Bucketed(LENGTHS, max_tokens=64 * 4096), 512),
        (Backwards(samplers.Bucketed(LENGTHS)), 512),
        (torch.utils.data.BatchSampler(ByLength(LENGTHS), 512, drop_last=False), 512),
    ],
)
def test_the_largest_of_8_slices_is_within_5_percent_of_the_mean(sampler, batch_size):
    before = tokens_of(by_step(sampler, batch_size, 8, "contiguous"))
    after = tokens_of(by_step(sampler, batch_size, 8, "balanced"))
    assert np.array_equal(before.sum(axis=1), after.sum(axis=1))
    assert after.max(axis=1).sum() < before.max(axis=1).sum()
    assert after.max(axis=1).sum() < 1.05 * after.mean(axis=1).sum()


@pytest.mark.parametrize(
    ("policy", "max_tokens"), [("partial", None), ("pad", None), ("drop", None), ("partial", 5000)]
)
@pytest.mark.parametrize("world", [1, 3, 8])
def test_rows_and_fillers_are_as_many_as_in_contiguous_slices(policy, max_tokens, world):
    lengths = LENGTHS[:69]
    sampler = samplers.Bucketed(lengths, max_tokens)
    plain = by_step(sampler, 16, world, "contiguous", lengths, last_batch=policy)
    balanced = by_step(sampler, 16, world, "balanced", lengths, last_batch=policy)
    for expected, step in zip(plain, balanced, strict=True):
        for theirs, batch in zip(expected, step, strict=True):
            assert batch.valid.equal(theirs.valid) and batch.global_size == theirs.global_size
            assert batch["number"].equal(batch.indices)
        real = torch.cat([batch.indices[batch.valid] for batch in step])
        expected_real = torch.cat([batch.indices[batch.valid] for batch in expected])
        assert sorted(real.tolist()) == sorted(expected_real.tolist())


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 9), st.booleans())
def test_any_batch_is_dealt_whole_and_in_order(lengths, count, pads):
    policy = "pad" if pads else "partial"
    parts = [Slice(number, count, 40, "balanced", policy) for number in range(count)]
    order = parts[0].balanced(np.array(lengths, float))
    assert np.array_equal(order, parts[-1].balanced(np.array(lengths, float)))
    dealt = [order[part.positions(len(lengths))].tolist() for part in parts]
    assert all(own == sorted(own) for own in dealt)
    assert sorted(np.concatenate(dealt)) == list(range(40 if pads else max(len(lengths), count)))


def test_a_rank_with_one_row_more_gets_the_short_ones():
    lengths = np.array([10, 10, 10, 14, 14])
    (step,) = by_step(samplers.Bucketed(lengths), 5, 2, "balanced", lengths)
    assert [batch["length"].tolist() for batch in step] == [[10, 10, 10], [14, 14]]


def unordered(steps):
    return [(epoch, step, sorted(rows)) for epoch, step, rows in steps]


@pytest.mark.parametrize("mixing", [[], [T.Normalize(0.5, 0.5), T.MixUp(num_classes=3)]])
def test_a_samples_bytes_do_not_depend_on_the_world(photos, mixing):
    options = {"sampler": samplers.Bucketed(LENGTHS[: len(photos)]), "transform": AUGMENT + mixing}
    expected = unordered(global_batches([loader(photos, 8, **options)]))
    made = loader(photos, 8, slicing="balanced", **options)
    for world in (2, 3):
        assert unordered(global_batches(shards(made, world))) == expected


def test_replicas_get_the_same_slice():
    sampler = samplers.Bucketed(LENGTHS)
    paired = by_step(sampler, 512, 4, "balanced", replicas=2)
    for step, (first, second) in zip(paired, by_step(sampler, 512, 2, "balanced"), strict=True):
        for batch, expected in zip(step, [first, first, second, second], strict=True):
            assert batch.indices.equal(expected.indices)


def test_a_run_resumes_on_another_world():
    def ranks(world):
        sampler = samplers.Bucketed(LENGTHS[:70])
        source = sources.Table({"length": LENGTHS[:70]})
        return shards(loader(source, 12, sampler=sampler, slicing="balanced"), world)

    _, state = run_on(ranks(4), 2)[-1]
    resumed = ranks(3)
    for shard in resumed:
        shard.load_state_dict(state)
    assert run_on(resumed, 7) == run_on(ranks(3), 9)[2:]


def test_it_is_refused_without_a_length_for_each_sample(tmp_path):
    with pytest.raises(ArgumentError, match=r"Shuffled\(\) has none.*Bucketed"):
        loader(range(8), 4, slicing="balanced")
    with pytest.raises(ArgumentError, match="has none"):
        loader(range(8), 4, slicing="balanced", sampler=samplers.Sequences([2] * 4))
    with pytest.raises(ArgumentError, match="has 7 lengths and the source 8"):
        loader(range(8), 4, slicing="balanced", sampler=ShuffledWithLengths([1] * 7))
    with pytest.raises(ArgumentError, match="Length 0 is nan"):
        loader(range(8), 4, slicing="balanced", sampler=ShuffledWithLengths([np.nan] * 8))
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 8)
    with pytest.raises(ArgumentError, match="a stream does not have"):
        loader(sources.Stream(tmp_path / "a.jsonl", shuffle_buffer=0), 4, slicing="balanced")
