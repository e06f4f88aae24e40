"""MixUp, CutMix and Mosaic take their partners from the global batch, on any number of ranks."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from testbed.writers import write_parquet
from tests.helpers.support import (
    check_resumes_anywhere,
    encode,
    global_batches,
    loader,
    photo,
    shards,
)

COUNT = 23
# Image n has the level 10 n everywhere, and is of class n.
FILES = [encode(Image.new("L", (20, 16), 10 * n), "PNG") for n in range(COUNT)]
TABLE = sources.Table({"image": FILES, "label": range(COUNT)})
MIX_UP, CUT_MIX = T.MixUp(num_classes=COUNT), T.CutMix(num_classes=COUNT)
EITHER = T.RandomChoice([MIX_UP, CUT_MIX])
MIXERS = {
    "either": [EITHER],
    "sometimes": [T.RandomApply([T.ToFloat(), CUT_MIX], 0.7), T.ToFloat()],
    "mosaic": [T.Mosaic(12)],
    "both": [T.Mosaic(12), T.RandomErasing(), MIX_UP],
}


@pytest.mark.parametrize("step", [MIX_UP, CUT_MIX, EITHER])
@pytest.mark.parametrize("before", [[], [T.Cast("float32")]])
def test_labels_weigh_what_the_pixels_hold(step, before):
    shares = []
    for batch in loader(TABLE, 8, transform=[T.Decode(), *before, step]):
        labels, indices = batch["label"], batch.indices.tolist()
        assert labels.dtype == torch.float32 and torch.allclose(labels.sum(1), torch.tensor(1.0))
        expected = labels @ (10 * torch.arange(COUNT, dtype=torch.float32))
        assert torch.allclose(batch["image"].float().mean((1, 2, 3)), expected, atol=0.51)
        for row, index in enumerate(indices):
            pair = indices[row & ~1 :][:2]
            assert set(labels[row].nonzero().flatten().tolist()) <= set(pair)
            shares.append(labels[row, index].item())
            assert len(pair) == 2 or shares[-1] == 1
    assert len(set(shares)) > 5


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_the_shares_have_torchvision_s_distribution(name):
    torch.manual_seed(0)
    pair = torch.zeros(2, 1, 16, 20), torch.arange(2)
    theirs = torch.stack(
        [getattr(v2, name)(alpha=0.6, num_classes=2)(*pair)[1][0, 0] for _ in range(1500)]
    )
    table = sources.Table(
        {"image": np.zeros((3000, 1, 16, 20), np.uint8), "label": np.arange(3000) % 2}
    )
    steps = [getattr(T, name)(0.6, num_classes=2)]
    ours = next(iter(loader(table, 3000, sampler=samplers.Sequential(), transform=steps)))["label"][
        ::2, 0
    ]
    levels = torch.linspace(0.05, 0.95, 10)
    assert torch.allclose(ours.quantile(levels), theirs.quantile(levels), atol=0.06)


def stream(tmp_path, lanes):
    for number in range(4):
        part = {"image": FILES[number::4], "label": range(COUNT)[number::4]}
        write_parquet(tmp_path / f"{number}.parquet", part, row_group_size=2)
    return sources.Stream(tmp_path, shuffle_buffer=12, lanes=lanes)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(
    "options", [{}, {"slicing": "strided"}, {"last_batch": "pad"}, {"sampler": samplers.Repeated()}]
)
def test_any_world_gives_the_same_batches(mixer, options):
    def build():
        return loader(TABLE, 9, transform=[T.Decode(), *MIXERS[mixer]], **options)

    check_resumes_anywhere(build, 5, worlds=(3, 2, 9))


def test_a_pair_is_mixed_even_if_its_four_are_not_whole():
    def build():
        return loader(TABLE, 7, transform=[T.Decode(), *MIXERS["both"]])

    check_resumes_anywhere(build, 5, worlds=(7, 3, 2))


@pytest.mark.parametrize("mixer", ["either", "both"])
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize("kind", ["stream", "parquet"])
@pytest.mark.filterwarnings("ignore::raydl.RaydlWarning")
def test_lanes_and_readers_may_cut_a_group(cluster, tmp_path, mixer, last_batch, kind):
    source, options = stream(tmp_path, 3), {"last_batch": last_batch}
    if kind == "parquet":
        source, options["sampler"] = sources.Parquet(tmp_path), samplers.Blocks(lanes=3)
    options["transform"] = [T.Decode(), *MIXERS[mixer]]
    alone = list(global_batches([loader(source, 9, **options).iterator()]))
    assert sum(len(rows) for *_, rows in alone) == COUNT
    with loader(source, 9, **options) as made:
        assert list(global_batches(made.streaming_split(4))) == alone
    if (mixer, last_batch) == ("both", "partial"):
        with loader(source, 9, readers=raydl.Readers(per_shard=2), **options) as made:
            assert list(global_batches([made.iterator()])) == alone


@pytest.mark.parametrize("world", [1, 2, 3, 6])
def test_fillers_and_replaced_samples_are_nobody_s_partner(world):
    files = [b"no image" if n == 3 else FILES[n][:-30] if n == 4 else FILES[n] for n in range(9)]
    table = sources.Table({"image": files, "label": range(9)})
    options = {"on_error": "replace", "last_batch": "pad", "sampler": samplers.Sequential()}
    ranks = shards(loader(table, 6, transform=[T.Decode(), MIX_UP], **options), world)
    steps = list(zip(*ranks, strict=True))
    labels = torch.cat([batch["label"] for step in steps for batch in step])
    valid = torch.cat([batch.valid for step in steps for batch in step])
    assert valid.int().tolist() == [1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 0]
    assert (labels > 0).sum(1).tolist() == [2, 2, 1, 1, 1, 1, 2, 2, 1, 1, 1, 1]
    assert sum(rank.metrics()["bad_samples"] for rank in ranks) == 2


def test_a_rank_reads_more_only_where_its_slice_cuts_a_group():
    class Counting(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    samples, read = Counting({"image": photo(8, 8), "label": n} for n in range(12)), []
    made = loader(samples, 12, transform=[MIX_UP], sampler=samplers.Sequential())
    for world, expected in ((2, [6, 7, 8, 9, 10, 11]), (4, [2, 3, 4, 5])):
        shard = made.shard(1, world)
        read.clear()
        next(iter(shard))
        assert read == expected


def test_a_mosaic_holds_all_four_and_a_short_group_only_itself():
    boxes = {"boxes": [[[0.0, 0, 20, 16]]] * 6, "labels": [[n] for n in range(1, 7)]}
    table = sources.Table({"image": FILES[1:7], **boxes})
    steps = [T.Decode(boxes="boxes", per_box="labels"), T.Mosaic(40, fill=255)]
    (batch,) = loader(table, 6, sampler=samplers.Sequential(), transform=steps, collate=list)
    assert [sorted(each["labels"]) for each in batch] == [[1, 2, 3, 4]] * 4 + [[5], [6]]
    assert len({each["boxes"].tobytes() for each in batch}) == 5
    for each in batch:
        expected = torch.full((3, 40, 40), 255, dtype=torch.uint8)
        for (left, top, right, bottom), label in zip(
            each["boxes"].astype(int), each["labels"], strict=True
        ):
            expected[:, top:bottom, left:right] = 10 * label
        assert torch.equal(each["image"], expected)


def test_mistakes():
    sample = {"image": FILES[0], "label": 0, "boxes": [[0.0, 0, 9, 9]], "kinds": np.array([1])}
    with pytest.raises(ValueError, match="cannot be mixed"):
        loader([sample], 1, transform=[T.Decode(boxes="boxes"), MIX_UP])
    with pytest.raises(ValueError, match="'kinds' seems to have an entry for each box"):
        loader([sample], 1, transform=[T.Decode(boxes="boxes"), T.Mosaic(8)])
    with pytest.raises(raydl.SampleError, match="below num_classes=3"):
        list(loader(TABLE, 8, transform=[T.Decode(), T.CutMix(num_classes=3)]))
    with pytest.raises(raydl.SampleError, match="Resize first"):
        list(loader(TABLE, 8, transform=[T.Decode(), T.ScaleJitter(30), MIX_UP]))
    with pytest.raises(ValueError, match="frames of sequences"):
        list(loader(TABLE, 2, sampler=samplers.Sequences([20, 3]), transform=[T.Decode(), MIX_UP]))


def test_pairs_of_a_torch_dataset():
    images, labels = next(iter(loader([(photo(seed=n), n) for n in range(2)], 2, transform=MIX_UP)))
    assert images.shape == (2, 3, 48, 64) and (labels[:, :2] > 0).all()
