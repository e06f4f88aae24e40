import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.data.chunks import Chunks
from raydl.data.user_data import FunctionData
from raydl.order import lane_layout
from raydl.samplers.base import schedule_of
from testbed.writers import write_parquet
from tests.helpers.support import global_batches, loader, rows, shards


@pytest.fixture(scope="module")
def sorted_rows(tmp_path_factory):
    """64 row groups of unequal size, sorted by class."""
    root, chance, start = tmp_path_factory.mktemp("sorted"), np.random.default_rng(0), 0
    for number in range(8):
        size = 8 * int(chance.integers(700, 1300))
        table = {
            "id": np.arange(start, start + size),
            "label": [number] * size,
            "x": chance.random(size),
        }
        write_parquet(root / f"{number}.parquet", table, row_group_size=size // 8)
        start += size
    return sources.Parquet(root), sum(file.stat().st_size for file in root.iterdir())


class ChunkedRange(FunctionData):
    def __init__(self, sizes):
        super().__init__(int, sum(sizes), None)
        self.chunks = lambda: Chunks(np.array(sizes))


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any),
    st.integers(1, 20),
    st.none() | st.integers(1, 20),
    st.none() | st.integers(1, 300),
    st.booleans(),
)
def test_every_sample_once_and_only_the_last_step_short(sizes, batch_size, count, buffer, shuffle):
    count = count and min(count, batch_size)
    data = ChunkedRange(sizes)
    sampler = schedule_of(samplers.Blocks(shuffle, buffer, count), data, batch_size)
    epoch = samplers.Epoch(1, sum(sizes), batch_size, 0)
    batches = [sampler.batches(epoch, n, n + 1)[0].indices for n in range(sampler.num_steps(epoch))]
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}


def test_default_lanes():
    cases = [(4096, 3), (4096, 8), (4096, 63), (4096, 64), (4096, 9999), (12, 9999), (1, 9999)]
    assert [lane_layout.default_lanes(*case) for case in cases] == [1, 2, 8, 16, 64, 8, 1]


def test_a_lane_shuffles_windows_of_its_own_rows():
    def lanes_of(sampler, epoch=0):
        steps = np.array(list(loader(range(512), 4, sampler=sampler).plan(epoch)))
        return steps[:, :2].ravel(), steps[:, 2:].ravel()

    assert np.concatenate(lanes_of(samplers.Blocks(False, lanes=2))).tolist() == list(range(512))
    unshuffled = lanes_of(samplers.Blocks(shuffle_buffer=1, lanes=2))
    for lane, plain in zip(
        lanes_of(samplers.Blocks(shuffle_buffer=32, lanes=2)), unshuffled, strict=True
    ):
        assert np.array_equal(np.sort(lane.reshape(-1, 16)), np.sort(plain.reshape(-1, 16)))
        assert not np.array_equal(lane, plain)
    assert set(lanes_of(samplers.Blocks(shuffle_buffer=1, lanes=2), epoch=1)[0]) != set(
        unshuffled[0]
    )


def test_sorted_files_give_mixed_batches_from_the_first_step(sorted_rows):
    for batch in list(loader(sorted_rows[0], 256))[:-1]:
        assert len(set(batch["label"].tolist())) >= 5


@pytest.mark.parametrize("world", [1, 2, 4, 8])
@pytest.mark.parametrize("scramble", [False, True])
def test_ranks_together_read_little_more_than_the_data(sorted_rows, world, scramble):
    source, stored = sorted_rows
    if scramble:
        source = source.subset(np.random.default_rng(0).permutation(len(source))[:50_000])
    ranks = shards(loader(source, 256), world)
    epochs = 3  # Several, since the last step already fetches for the next epoch.
    for shard in ranks * epochs:
        for _ in shard:
            assert len(shard._consumer._prefetcher.pool._reader.context._chunks) <= 5 * 16 // world
    # Below 1, since chunks that are held at an epoch's end serve the next one.
    assert 0.6 < sum(shard.metrics()["bytes_read"] for shard in ranks) / stored / epochs < 1.3


def test_more_ranks_than_lanes_warn(sorted_rows):
    with pytest.warns(raydl.RaydlWarning, match="32 ranks share 16 lanes"):
        loader(sorted_rows[0], 64).streaming_split(32)
    with pytest.raises(ValueError, match="8 lanes cannot share a batch of 4"):
        loader(sorted_rows[0], 4, sampler=samplers.Blocks(lanes=8))
    with pytest.raises(TypeError, match="shuffle_buffer must be an integer"):
        samplers.Blocks(shuffle_buffer=True)


def test_readers_that_divide_each_step_give_the_same_batches(cluster, photos, tmp_path):
    table = {
        "image": [photos[n % 26]["image"] for n in range(41)],
        "name": [f"n{n}" for n in range(41)],
        "ids": [[n] * (n % 5) for n in range(41)],
        "pair": [[n, n] for n in range(41)],
    }
    table["thumbnail"] = table["whole"] = table["image"]
    source = sources.Parquet(write_parquet(tmp_path / "a.parquet", table, row_group_size=2))
    images = ["image", "thumbnail", "whole"]
    steps = [
        T.Decode(images),
        T.RandomResizedCrop(8, field=images[:2]),
        T.Normalize(0.5, 0.2, field=images),
    ]
    how = {"ids": collate.Padded(), "thumbnail": collate.Images("NHWC"), "whole": collate.Padded()}

    def summary(samples):
        return [(sample["name"], float(sample["image"].sum())) for sample in samples], torch.rand(1)

    for options in (
        {"collate": how, "meta": ["indices"]},
        {"collate": summary, "last_batch": "pad"},
    ):
        expected = loader(source, 8, transform=steps, **options)
        with loader(
            source, 8, transform=steps, readers=raydl.Readers(per_shard=2), **options
        ) as made:
            show = rows if "meta" in options else str
            for _ in range(2):
                assert list(map(show, made)) == list(map(show, expected))


def test_tables_through_actors(cluster, sorted_rows):
    source, stored = sorted_rows
    with loader(source, 1000, readers=raydl.Readers(per_shard=2)) as made:
        ranks = made.streaming_split(2)
        assert list(global_batches(ranks)) == list(global_batches(shards(loader(source, 1000), 1)))
        assert sum(shard.metrics()["bytes_read"] for shard in ranks) / stored > 0.9
