import itertools
from collections import Counter

import numpy as np
import pytest

from raydl import samplers
from raydl.core.permutation import permute
from raydl.core.randomness import Draws, derive


def order(size, number=0, seed=0):
    return samplers.Shuffled().batch(samplers.Epoch(number, size, size, seed), 0)


def assert_uniform(counts):
    """A chi-squared test, within five standard deviations on either side."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * np.sqrt(2 * freedom) + 3


def many_orders(size, count, places=None):
    places = np.arange(size) if places is None else np.asarray(places)
    keys = np.repeat(derive(1, np.arange(count)), len(places))
    return permute(np.tile(places, count), size, keys).reshape(count, -1)


@pytest.mark.parametrize("power", range(1, 19))
def test_is_a_permutation_around_powers_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(order(size)), np.arange(size))


def test_is_a_permutation_at_every_small_size():
    for size in range(1, 400):
        assert sorted(order(size, size)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_order_of_a_few_samples_is_equally_likely(size):
    counts = Counter(map(tuple, many_orders(size, 40_000).tolist()))
    assert_uniform([counts[order] for order in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [17, 100, 257, 300])
def test_neighbours_land_anywhere_independently(size):
    first, second = many_orders(size, 600_000, places=[0, 1]).T
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert_uniform(counts[~np.eye(size, dtype=bool)])


def test_a_large_order_has_no_pattern():
    shuffled = order(1_000_003)
    assert_uniform(np.histogram2d(np.arange(len(shuffled)), shuffled, bins=40)[0])
    assert_uniform(np.histogram2d(shuffled[:-1], shuffled[1:], bins=40)[0])


def test_seed_and_epoch_are_not_added():
    orders = {tuple(order(50, number, seed)) for seed in range(4) for number in range(4)}
    assert len(orders) == 16


def test_draws_are_uniform_and_independent():
    pairs = np.array([(d.uniform(), d.uniform()) for d in (Draws(k, 0) for k in range(20_000))])
    assert_uniform(np.histogram2d(*pairs.T, bins=10, range=[(0, 1), (0, 1)])[0])
    long = Draws(0, 0)
    assert len({long.uniform() for _ in range(100)}) == 100


@pytest.mark.parametrize("sizes", [[257], [1000, 300, 4097], [5000, 9], [10_000] * 3])
def test_many_positions_of_a_shuffle_are_what_each_alone_is(sizes):
    chance, sizes, keys = (
        np.random.default_rng(0),
        np.array(sizes),
        derive(3, np.arange(len(sizes))),
    )
    which = chance.integers(len(sizes), size=20_000)
    places = chance.integers(sizes[which])
    assert np.array_equal(
        permute(places, sizes, keys, which), permute(places, sizes[which], keys[which])
    )
