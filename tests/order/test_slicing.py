import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import samplers
from raydl.order.slicing import Slice
from tests.helpers.support import AUGMENT, global_batches, loader, rows, shards


def numbered(photos, size, batch_size, **options):
    source = photos.subset(np.arange(size) % len(photos))
    return loader(source, batch_size, **{"sampler": samplers.Sequential(), **options})


def drawn(shard):
    return [[index if valid else None for index, valid, *_ in rows(batch)] for batch in shard]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("partial", [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7], [9]]]),
        ("pad", [[[0, 1], [4, 5], [8, 9]], [[2, 3], [6, 7], [None, None]]]),
        ("drop", [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
    ],
)
def test_last_batch_policies(photos, policy, expected):
    assert [drawn(s) for s in shards(numbered(photos, 10, 4, last_batch=policy), 2)] == expected


@pytest.mark.filterwarnings("ignore:.*gets a filler")
@pytest.mark.parametrize("slicing", ["contiguous", "strided"])
@pytest.mark.parametrize("policy", ["partial", "pad"])
@pytest.mark.parametrize(
    ("size", "world", "batch"), [(1, 2, 2), (10, 3, 3), (10, 3, 7), (26, 4, 8)]
)
def test_each_sample_is_valid_exactly_once(photos, size, world, batch, policy, slicing):
    ranks = shards(
        numbered(photos, size, batch, last_batch=policy, slicing=slicing, sampler=None), world
    )
    for _ in range(2):
        lengths = [len(shard) for shard in ranks]
        epoch = [drawn(shard) for shard in ranks]
        assert [len(steps) for steps in epoch] == lengths == [-(-size // batch)] * world
        assert all(step for steps in epoch for step in steps)
        seen = [index for steps in epoch for step in steps for index in step if index is not None]
        assert sorted(seen) == list(range(size))


@given(st.integers(1, 130), st.integers(0, 300), st.integers(1, 400), st.data())
def test_slices_partition_any_batch_evenly(count, extra, real, data):
    batch_size, real = count + extra, min(real, count + extra)
    slicing = data.draw(st.sampled_from(["contiguous", "strided"]))
    parts = [Slice(n, count, batch_size, slicing, "partial").positions(real) for n in range(count)]
    assert sorted(np.concatenate(parts)) == list(range(max(real, count)))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_strided_slices_and_replicas(photos):
    ranks = shards(numbered(photos, 4, 4, slicing="strided", replicas=2, transform=AUGMENT), 4)
    batches = [rows(next(iter(shard))) for shard in ranks]
    assert batches[0] == batches[1] and batches[2] == batches[3]
    assert [[row[0] for row in batch] for batch in batches[::2]] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
@pytest.mark.parametrize("slicing", ["contiguous", "strided"])
def test_global_batches_do_not_depend_on_the_world(photos, policy, slicing):
    made = loader(photos, 8, transform=AUGMENT, last_batch=policy, slicing=slicing)
    runs = [list(global_batches(shards(made, world), slicing)) for world in (1, 2, 3, 4)]
    assert runs[0] == runs[1] == runs[2] == runs[3]
    assert [[row[0] for row in step[2]] for step in runs[0]] == [b.tolist() for b in made.plan()]


def test_a_filler_warns_once(photos):
    _, second = shards(numbered(photos, 1, 2), 2)
    with pytest.warns(raydl.RaydlWarning, match='batch.valid.*"drop"'):
        (batch,) = second
    assert (batch.indices.tolist(), batch.valid.tolist(), batch.global_size) == ([0], [False], 1)
    assert drawn(second) == [[None]]


def test_worlds_that_do_not_fit(photos):
    with pytest.warns(raydl.RaydlWarning, match="does not divide") as caught:
        assert [s.batch_size for s in loader(photos, 8).streaming_split(3)] == [3, 3, 2]
    assert len(caught) == 1
    with pytest.raises(ValueError, match="global_batch_size=2 is too small for 3"):
        loader(photos, 2).streaming_split(3)
    with pytest.raises(ValueError, match="replicas=2 does not divide 3"):
        loader(photos, 6, replicas=2).streaming_split(3)
