"""A shard's face as a Ray Data iterator."""

import numpy as np
import pytest
import ray
import torch
from ray.data.collate_fn import ArrowBatchCollateFn, NumpyBatchCollateFn, PandasBatchCollateFn

import raydl
from raydl import samplers
from raydl import transforms as T
from tests.helpers.support import AUGMENT, loader


@pytest.fixture
def shard(photos):
    made = loader(photos, 8, transform=AUGMENT, sampler=samplers.Sequential(), last_batch="pad")
    return made.shard(0, 2)


def first(shard, method, **options):
    shard.set_epoch(0)
    return next(iter(getattr(shard, method)(**options)))


def test_properties(shard):
    assert isinstance(shard, ray.data.DataIterator) and isinstance(shard, raydl.Shard)
    assert (shard.rank, shard.world_size, shard.batch_size, shard.global_batch_size) == (0, 2, 4, 8)
    assert shard.schema().names == ["image", "label"]
    assert [(shard.epoch, shard.step) for _ in shard] == [(0, 1), (0, 2), (0, 3), (1, 0)]
    assert "4 batches" in shard.stats() and shard.metrics()["samples"] == 14


def test_formats_hold_the_same_values(shard):
    images = first(shard, "iter_torch_batches")["image"].numpy()
    assert np.array_equal(first(shard, "iter_batches")["image"], images)
    frame = first(shard, "iter_batches", batch_format="pandas")
    assert np.array_equal(np.stack(frame["image"]), images) and list(frame["label"]) == [0] * 4
    table = first(shard, "iter_batches", batch_format="pyarrow")
    assert np.array_equal(table["image"].combine_chunks().to_numpy(), images)
    row = first(shard, "iter_rows")
    assert np.array_equal(row["image"], images[0]) and row["label"] == 0


def test_rows_and_datasets_leave_out_fillers(shard, cluster):
    assert len(list(shard.iter_rows())) == 14
    dataset = shard.materialize()
    assert dataset.count() == 14 and dataset.take(1)[0]["image"].shape == (3, 16, 16)


def test_the_iterable_can_be_iterated_again(shard):
    batches = shard.iter_torch_batches(batch_size=4)
    assert len(batches) == 4
    assert [batch.epoch for _ in range(2) for batch in batches] == [0] * 4 + [1] * 4


def test_drop_last_drops_the_global_batch(photos):
    for rank in range(2):
        shard = loader(photos, 8).shard(rank, 2)
        batches = shard.iter_torch_batches(drop_last=True)
        assert len(batches) == len(list(batches)) == 3 and (shard.epoch, shard.step) == (1, 0)
    shard = loader(photos, 32).iterator()
    assert list(shard.iter_batches(drop_last=True)) == [] and next(iter(shard)).epoch == 1


def test_rebatching_is_refused(shard):
    with pytest.raises(ValueError, match="global_batch_size"):
        shard.iter_torch_batches(batch_size=8)


def test_local_shuffling_is_ignored_only_if_the_loader_shuffles(shard, tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    lines = {size: raydl.sources.Stream(tmp_path, shuffle_buffer=size) for size in (0, 8)}
    for in_order in (shard, loader(lines[0], 2).iterator()):
        with pytest.raises(ValueError, match="does not shuffle by itself"):
            in_order.iter_batches(local_shuffle_buffer_size=100)
    for source in (range(20), lines[8]):
        shuffled = loader(source, 2).iterator()
        with pytest.warns(raydl.RaydlWarning, match="ignored"):
            batch = first(shuffled, "iter_batches", local_shuffle_buffer_size=100)
        assert str(batch) == str(first(shuffled, "iter_batches"))
        shuffled.iter_batches(local_shuffle_seed=1)  # A second warning would fail the test.


def test_dtypes_and_device(shard):
    batch = first(shard, "iter_torch_batches", dtypes={"image": torch.float16}, pin_memory=True)
    assert (batch["image"].dtype, batch["label"].dtype) == (torch.float16, torch.int64)
    assert first(shard, "iter_torch_batches", dtypes=torch.float32)["label"].dtype == torch.float32
    with pytest.raises(ValueError, match="'img'.*'image'"):
        first(shard, "iter_torch_batches", dtypes={"img": torch.float16})


def test_another_device_gets_normalized_images(photos):
    shard = loader(photos, 4, transform=[*AUGMENT, T.Normalize(0.5, 0.2)]).iterator()
    image = first(shard, "iter_torch_batches", device="meta")["image"]
    assert image.is_meta and (image.dtype, image.shape) == (torch.float32, (4, 3, 16, 16))


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        (NumpyBatchCollateFn, "Batch"),
        (ArrowBatchCollateFn, "Table"),
        (PandasBatchCollateFn, "DataFrame"),
    ],
)
def test_collate_fn_gets_its_format(shard, base, expected):
    class Collate(base):
        def __call__(self, batch):
            return type(batch).__name__, torch.tensor(np.array(batch["label"]))

    name, labels = first(shard, "iter_torch_batches", collate_fn=Collate(), device="meta")
    assert name == expected and labels.is_meta
