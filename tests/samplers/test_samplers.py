import itertools
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import samplers
from raydl.core.randomness import key, uniforms
from tests.helpers.sampler_cases import ALL, case
from tests.helpers.support import loader, shards


def plan(sampler, size, batch_size, epoch=0, **options):
    return loader(range(size), batch_size, sampler=sampler, **options).plan(epoch)


def drawn(sampler, size, batch_size, epochs=1):
    return np.concatenate([b for e in range(epochs) for b in plan(sampler, size, batch_size, e)])


def assert_whole_passes(draws, members):
    """No member comes again before all have come."""
    for start in range(0, len(draws), len(members)):
        one_pass = list(draws[start : start + len(members)])
        assert len(set(one_pass)) == len(one_pass) and set(one_pass) <= set(members)


def test_subset():
    assert drawn(samplers.Subset([7, 2, 2, 9]), 10, 3).tolist() == [7, 2, 2, 9]
    first, second = drawn(samplers.Subset(range(30), shuffle=True), 50, 7, epochs=2).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(30)) and list(first) != list(second)


def test_cycle_reaches_every_sample_and_shuffles_each_pass_anew():
    draws = drawn(samplers.Cycle(range(10, 40), num_samples=4), 40, 3, epochs=15)
    assert_whole_passes(draws, range(10, 40))
    assert draws[:30].tolist() != draws[30:].tolist()
    assert drawn(samplers.Cycle([5, 3, 4], 2, shuffle=False), 6, 2, 3).tolist() == [5, 3, 4] * 2


def test_an_endless_sampler_has_no_len_and_goes_on():
    made = loader(range(5), 2, sampler=samplers.Cycle(range(5)))
    with pytest.raises(TypeError, match="endless"):
        len(made)
    for start in (0, 3, 6):
        made.set_epoch(0)
        assert [batch.step for batch in itertools.islice(made, 3)] == [start, start + 1, start + 2]


def test_balanced_covers_every_sample():
    assert sorted(drawn(samplers.Balanced(np.arange(400) // 100), 400, 32)) == list(range(400))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(1, 40), st.integers(1, 4))
def test_a_class_repeats_nothing_early_even_across_epochs(sizes, num_samples, per_class):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    draws = drawn(samplers.Balanced(labels, num_samples, per_class), len(labels), 7, epochs=6)
    for label in range(len(sizes)):
        assert_whole_passes(draws[labels[draws] == label], np.flatnonzero(labels == label))
    for epoch in labels[draws].reshape(6, num_samples):
        assert all(
            len(set(epoch[n : n + per_class])) == 1 for n in range(0, num_samples, per_class)
        )


def test_balanced_shuffles_the_classes_every_round_or_nothing_at_all():
    labels = np.repeat(range(5), [30, 3, 3, 2, 2])
    rounds = labels[drawn(samplers.Balanced(labels, 100), 40, 10)].reshape(20, 5)
    assert (np.sort(rounds) == range(5)).all() and len(set(map(tuple, rounds))) > 12
    plain = samplers.Balanced(["b", "a", "b", "a", "b"], 8, per_class=2, shuffle=False)
    assert drawn(plain, 5, 4).tolist() == [1, 3, 0, 2, 1, 3, 4, 0]
    groups = samplers.Balanced.from_groups({"x": [4, 2], "y": [9]}, 4, shuffle=False)
    assert drawn(groups, 10, 4).tolist() == [4, 9, 2, 9]


@pytest.mark.parametrize(
    "wrap",
    [
        tuple,
        np.array,
        pd.Series,
        pd.Categorical,
        pa.array,
        lambda v: pa.chunked_array([v[:2], v[2:]]),
        lambda v: pa.array(v).dictionary_encode(),
        lambda v: pd.Series(v, index=range(9, 3, -1)).convert_dtypes(),
    ],
)
def test_any_container(wrap):
    numbers = [2, 0, 1, 1, 2, 2]
    for build in (samplers.Balanced, samplers.Weighted, samplers.Subset, samplers.Bucketed):
        expected = drawn(build(numbers), 6, 4).tolist()
        assert drawn(build(wrap(numbers)), 6, 4).tolist() == expected
        assert drawn(build(torch.tensor(numbers)), 6, 4).tolist() == expected
    words = samplers.Balanced(wrap(["é", "a", "b", "b", "é", "é"]))
    assert repr(words) == repr(samplers.Balanced(numbers))


def test_weighted_follows_its_weights():
    counts = np.bincount(drawn(samplers.Weighted([0, 1, 3, 0, 6, 0], 50_000), 6, 500), minlength=6)
    assert np.allclose(counts / 50_000, [0, 0.1, 0.3, 0, 0.6, 0], atol=0.01)
    assert not counts[[0, 3, 5]].any()


@given(st.lists(st.sampled_from([0, 1e-9, 0.5, 1, 1e4]), min_size=1, max_size=200).filter(any))
def test_weighted_is_a_search_of_the_running_total(weights):
    points = uniforms(key("weighted", 0, 0), np.arange(300))
    expected = np.searchsorted(np.cumsum(weights) / sum(weights), points, side="right")
    assert drawn(samplers.Weighted(weights, 300), len(weights), 64).tolist() == expected.tolist()


@given(
    st.lists(st.integers(3, 40), min_size=1, max_size=6),
    st.integers(1, 6),
    st.integers(1, 3),
    st.sampled_from(["shortest", "longest"]),
    st.integers(0, 3),
)
def test_domains(sizes, per_batch, group, until, epoch):
    per_batch, owner = min(per_batch, len(sizes)), np.repeat(range(len(sizes)), sizes)
    steps = plan(samplers.Domains(sizes, per_batch, until), sum(sizes), per_batch * group, epoch)
    batches = np.array(list(steps))
    assert len(batches) == len(steps)
    for groups in owner[batches].reshape(-1, per_batch, group):
        assert (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == per_batch
    for domain in range(len(sizes)):
        assert_whole_passes(batches[owner[batches] == domain], np.flatnonzero(owner == domain))

    def ended(batches):
        spent = np.bincount(owner[batches].ravel(), minlength=len(sizes)) + group > sizes
        return spent.any() if until == "shortest" else spent.all()

    assert ended(batches) and not ended(batches[:-1])


def test_random_domains_meet_in_every_combination():
    steps = plan(samplers.Domains([200] * 5, per_batch=2), 1000, 2)
    assert len({frozenset(batch // 200) for batch in steps}) == 10


def test_a_tiny_domain_does_not_collapse_the_epoch_unnoticed():
    with pytest.raises(raydl.errors.ArgumentError, match='Domain 1.*4 samples.*until="longest"'):
        plan(samplers.Domains([1000, 4]), 1004, 8)
    assert len(plan(samplers.Domains([1000, 4], until="shortest"), 1004, 8)) == 1
    assert len(plan(samplers.Domains([1000, 4], until="longest"), 1004, 8)) == 250


def test_every_rank_gets_every_domain():
    joined = torch.utils.data.ConcatDataset([range(40), range(40, 80)])
    made = loader(joined, 8, sampler=samplers.Domains(joined))
    for shard in shards(made, 4):
        assert all((batch["item"] // 40).tolist() == [0, 1] for batch in shard)
    with pytest.warns(raydl.RaydlWarning, match="group of 4 is smaller than the world of 8"):
        made.streaming_split(8)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 12), st.booleans())
def test_sequences_play_whole_and_never_twice_at_once(lengths, batch_size, shuffle):
    batch_size, owner = min(batch_size, len(lengths)), np.repeat(range(len(lengths)), lengths)
    starts = np.cumsum(lengths) - lengths
    made = loader(range(len(owner)), batch_size, sampler=samplers.Sequences(lengths, shuffle))
    batches = list(itertools.islice(made, 130))
    frames, first = (
        np.array([getattr(b, n).numpy() for b in batches]) for n in ("indices", "first")
    )
    assert all(len(set(step)) == batch_size for step in owner[frames])
    assert np.array_equal(first, np.isin(frames, starts)) and first[0].all()
    assert np.array_equal(first[1:], np.isin(frames[:-1], starts + lengths - 1))
    assert (np.diff(frames, axis=0)[~first[1:]] == 1).all()
    assert set(frames.ravel()) == set(range(len(owner)))
    assert [made.plan()[step].tolist() for step in (77, 3)] == frames[[77, 3]].tolist()


def test_long_sequences_play_as_often_as_short_ones():
    lengths = np.array([3, 9] * 50)
    steps = itertools.islice(plan(samplers.Sequences(lengths), 600, 16), 4000)
    counts = np.bincount(np.concatenate(list(steps)))[np.cumsum(lengths) - lengths]
    assert counts.max() - counts.min() <= 1


def test_sequences_in_order_and_pickled_once_started():
    sampler = samplers.Sequences([2, 1, 3], shuffle=False)
    steps = [b.tolist() for b in itertools.islice(plan(sampler, 6, 2), 5)]
    assert steps == [[0, 2], [1, 3], [2, 4], [0, 5], [1, 2]]
    assert plan(pickle.loads(pickle.dumps(sampler)), 6, 2)[3].tolist() == steps[3]


def test_the_frames_of_one_playing_share_their_randomness():
    batches = list(itertools.islice(case("sequences"), 20))
    for before, after in itertools.pairwise(batches):
        assert (before["noise"] == after["noise"]).all(1).equal(~after.first)


@pytest.mark.parametrize(
    "name", sorted(set(ALL) - {"sequential", "custom", "torch with a generator"})
)
def test_seed_and_epoch_are_not_added(name):
    def start(seed, epoch):
        return str(list(itertools.islice(case(name, seed=seed).plan(epoch), 3)))

    assert max(Counter(start(s, e) for s, e in [(1, 1), (2, 0), (1, 0), (0, 1)]).values()) == 1


class Returns(samplers.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def num_steps(self, epoch):
        return 1

    def batch(self, epoch, step):
        return self.indices


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: samplers.Balanced([0, 1]), "2 labels, but the source has 10"),
        (lambda: samplers.Balanced([0] * 9 + [None]), "1 missing values, the first at index 9"),
        (lambda: samplers.Balanced(pd.Series([1, None] * 5, dtype="Int64")), "5 missing values"),
        (lambda: samplers.Balanced(None), "labels must be a sequence"),
        (lambda: samplers.Balanced.from_groups([[1], []]), "Class 1 has 0 samples.*Leave it out"),
        (lambda: samplers.Balanced.from_groups([[1], [10]]), "index 10.*from 0 to 9"),
        (lambda: samplers.Subset([3, -1]), "index -1.*10 samples"),
        (lambda: samplers.Subset([0.5]), "must be integers"),
        (lambda: samplers.Cycle([]), "empty"),
        (lambda: samplers.Weighted([1] * 9 + [np.nan]), "Weight 9 is nan.*Use 0"),
        (lambda: samplers.Weighted([0] * 10), "above 0"),
        (lambda: samplers.Weighted([1] * 9), "9 weights"),
        (lambda: samplers.Domains([3, 3, 4]), "=4 does not divide into 3 equal.*such as 6"),
        (lambda: samplers.Domains([9, 1]), 'Domain 1.*1 samples.*group of 2.*until="longest"'),
        (lambda: samplers.Domains([10, 0]), "Domain 1 has 0 samples"),
        (lambda: samplers.Domains([5, 4]), "add up to 9"),
        (lambda: samplers.Domains([5, 5], per_batch=3), "there are 2"),
        (lambda: samplers.Sequences([5, 5]), "2 sequences cannot fill 4.*to 2"),
        (lambda: samplers.Repeated(0), "times must be at least 1"),
        (lambda: samplers.Bucketed([1] * 9), "9 lengths"),
        (lambda: samplers.Bucketed([]), "empty"),
        (lambda: samplers.Bucketed(["long"] * 10), "must all be numbers"),
        (lambda: samplers.Bucketed([1] * 9 + [None]), "Length 9 is nan"),
        (lambda: samplers.Bucketed(range(10), 7), "Sample 8 has length 8, and 2 of 10.*it to 9"),
        (lambda: Returns([10]), "epoch 0, step 0 holds index 10"),
        (lambda: Returns(range(5)), "5 indices, but global_batch_size is 4"),
        (lambda: Returns([]), "is empty"),
        (lambda: samplers.Shuffled, r"Write Shuffled\("),
    ],
)
def test_errors_give_the_numbers_and_the_fix(build, message):
    with pytest.raises(raydl.RaydlError, match=message):
        list(loader(range(10), 4, sampler=build()))
