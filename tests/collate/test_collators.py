import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from raydl import collate, samplers, sources
from raydl import transforms as T
from tests.helpers.support import AUGMENT, loader, photo


def chw(dtype=torch.uint8, height=5, width=7):
    return (torch.rand(3, height, width) * 255).to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_images_from_either_layout(layout, dtype):
    images = [chw(dtype) for _ in range(3)]
    expected = torch.stack(images) if layout == "NCHW" else torch.stack(images).permute(0, 2, 3, 1)
    for given_as in (images, [image.permute(1, 2, 0).numpy() for image in images]):
        batch = collate.Images(layout, dtype)(given_as)
        assert batch.equal(expected) and batch.is_contiguous() and batch.dtype == dtype


def test_tensors_with_gradients_or_other_strides_are_stacked_too():
    images = [chw(torch.float32) for _ in range(3)]
    expected = torch.stack(images)
    interleaved = images[2].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    for last in (images[2].clone().requires_grad_(), interleaved, images[2].numpy()):
        assert collate.Images()([*images[:2], last]).equal(expected)


def test_images_as_a_data_loader_s_collate_fn():
    pairs = [(chw(height=200, width=200), n, f"n{n}") for n in range(12)]
    collator = pickle.loads(pickle.dumps(collate.Images()))
    for workers in (0, 1):
        ours = list(DataLoader(pairs, 4, collate_fn=collator, num_workers=workers))
        for (images, labels, names), theirs in zip(ours, DataLoader(pairs, 4), strict=True):
            assert images.equal(theirs[0]) and labels.equal(theirs[1]) and names == list(theirs[2])
    batch = collate.Images("NHWC")([{"image": photo(), "label": 1}] * 2)
    assert batch["image"].shape == (2, 48, 64, 3) and batch["label"].tolist() == [1, 1]


def test_buffers_return_when_the_last_view_is_gone_and_are_bounded():
    collator, images = collate.Images(buffers=2), [chw(height=300, width=300)] * 2
    held = [collator(images) for _ in range(5)]
    addresses = {batch.data_ptr() for batch in held}
    view = held[0][1].numpy()[0]
    assert len(addresses) == 5
    del held
    assert len(collator._pool._idle) == 2
    zeros = [collator([torch.zeros_like(images[0])] * 2) for _ in range(3)]
    assert zeros[0].data_ptr() in addresses and np.array_equal(view, images[0][0])
    unpooled = collate.Images(buffers=0)
    unpooled(images)
    assert not unpooled._pool._idle


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "empty list"),
        ([chw(), b"\xff\xd8"], r"Item 1 .*undecoded bytes.*Decode\(\)"),
        ([(b"\xff\xd8", 1)], r"Item 0 .*Decode\(\)"),
        ([chw(), chw(), chw(height=6)], "Item 2 has size 6x7, but the first has 5x7.*Resize"),
        ([chw(), chw(torch.float32)], "Item 1 has dtype float32.*ToFloat"),
        ([chw(), chw().permute(1, 2, 0)], "Item 1 has layout HWC"),
        ([chw(), chw()[:1]], "Item 1 has channel count 1.*Decode"),
        ([chw(torch.float64)], "Item 0 has dtype float64.*Cast"),
    ],
)
def test_images_that_do_not_fit(items, message):
    with pytest.raises(ValueError, match=message):
        collate.Images()(items)


def test_dtype_checks_and_never_converts():
    with pytest.raises(ValueError, match="uint8, not float32. Add ToFloat"):
        collate.Images(dtype=np.float32)([chw()])


def test_images_in_a_loader(photos):
    steps = [*AUGMENT, T.Normalize((0.1, 0.2, 0.3), 0.5)]
    plain = next(iter(loader(photos, 4, transform=steps)))
    for how in (collate.Images("NHWC", "float32"), {"image": collate.Images("NHWC")}):
        batch = next(iter(loader(photos, 4, transform=steps, collate=how)))
        assert batch["image"].equal(plain["image"].permute(0, 2, 3, 1)) and batch.valid.all()
    with pytest.raises(ValueError, match="collate: there is no field 'img'"):
        loader(photos, 4, collate={"img": collate.Images()})


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=9), min_size=1, max_size=5).filter(any),
    st.sampled_from(["left", "right"]),
    st.sampled_from(["start", "end"]),
    st.none() | st.integers(1, 6),
    st.integers(1, 4),
)
def test_padded_and_ragged_sequences(sequences, side, keep, most, multiple):
    cut = [
        torch.tensor(s[:most] if keep == "start" else s[-(most or 0) :], dtype=int)
        for s in sequences
    ]
    expected = pad_sequence(cut, True, -1, side)
    extra = -expected.shape[1] % multiple
    expected = torch.nn.functional.pad(
        expected, (0, extra) if side == "right" else (extra, 0), value=-1
    )
    padded = collate.Padded(side, most, keep, -1, multiple)
    values, mask = padded(sequences)
    assert values.equal(expected) and mask.equal(expected >= 0)

    table = sources.Table({"a": sequences, "b": sequences, "c": sequences})
    how = {"a": padded, "b": collate.Ragged(), "c": collate.List()}
    for source in (table, list(table)):
        (batch,) = loader(source, len(table), sampler=samplers.Sequential(), collate=how)
        assert batch["a"].equal(values) and batch["a_mask"].equal(mask)
        assert [row.tolist() for row in batch["c"]] == sequences
        flat, offsets = batch["b"]
        assert [row.tolist() for row in flat.split(offsets.diff().tolist())] == sequences


def test_padded_boxes_keypoints_and_images():
    samples = [
        {
            "boxes": np.ones((3, 4), np.float32),
            "points": torch.ones(3, 17, 3),
            "image": chw(),
            "n": 1,
        },
        {"boxes": [], "points": torch.ones(1, 17, 3), "image": chw(height=9, width=5), "n": 2},
    ]
    batch = collate.Padded(multiple=2)(samples)
    assert {name: tuple(value.shape[1:]) for name, value in batch.items()} == {
        "boxes": (4, 4),
        "boxes_mask": (4,),
        "points": (4, 17, 3),
        "points_mask": (4,),
        "image": (3, 10, 8),
        "image_mask": (10, 8),
        "n": (),
    }
    assert batch["boxes"].dtype == torch.float32 and batch["image_mask"].sum((1, 2)).tolist() == [
        35,
        45,
    ]
    assert (
        batch["image"][1, :, :9, :5].equal(samples[1]["image"])
        and not batch["image"][1, :, 9:].any()
    )
    left = collate.Padded("left", max_length=2, keep="end", dims=[1], mask=False)
    assert left([np.array([[1, 2, 3]]), np.array([[4]])]).tolist() == [[[2, 3]], [[0, 4]]]


def test_padding_comes_after_normalizing(photos):
    (batch,) = loader(
        photos, 26, transform=[T.Decode(), T.Normalize(-1, 1)], collate=collate.Padded()
    )
    assert (batch["image"] >= 1).equal(batch["image_mask"][:, None].expand_as(batch["image"]))


@pytest.mark.parametrize(
    ("collator", "items", "message"),
    [
        (collate.Padded(), [[1], ["a"]], "Item 1 .*Lookup"),
        (collate.Padded(value=-1), [np.ones(2, np.uint8)], "does not fit in uint8"),
        (collate.Padded(), [{"x": [1], "x_mask": 1}], "overwrite"),
        (collate.Ragged(), [np.ones((1, 2)), np.ones((1, 3))], r"Item 1 has rows of shape \(3,\)"),
        (collate.List(), [], "empty list"),
    ],
)
def test_sequences_that_do_not_fit(collator, items, message):
    with pytest.raises(ValueError, match=message):
        collator(items)


def test_list_gives_tensors_of_their_own():
    arrays = [np.ones(2), np.ones((3, 1))]
    tensors = collate.List()(arrays)
    tensors[0] += 1
    assert [tuple(t.shape) for t in tensors] == [(2,), (3, 1)] and arrays[0].sum() == 2


@pytest.mark.parametrize("counts", [(3, 3, 1, 1, 4, 4), (2, 5, 3, 3, 4, 1)])
@pytest.mark.parametrize(
    ("name", "columns", "schema"),
    [("x", 4, None), ("keypoints", 6, None), ("x", 6, sources.Array("float32", (None, 17, 6)))],
)
def test_padded_keypoints_never_pass_for_images(counts, name, columns, schema):
    def get(index):
        return {name: np.ones((counts[index], 17, columns), np.float32)}

    source = sources.Function(get, 6, schema and {name: schema})
    for batch in loader(source, 2, sampler=samplers.Sequential(), collate=collate.Padded()):
        own = [counts[index] for index in batch.indices]
        assert batch[name].shape == (2, max(own), 17, columns)
        assert batch[f"{name}_mask"].sum(1).tolist() == own
    assert collate.Padded()([torch.ones(3, 17, 4)] * 2).mask.shape == (2, 3)


def test_padded_axes_are_the_same_in_every_batch():
    def batches(shapes, name="x", **options):
        source = [{name: torch.ones(shape)} for shape in shapes]
        made = loader(source, 2, sampler=samplers.Sequential(), collate=collate.Padded(**options))
        return [tuple(batch[f"{name}_mask"].shape) for batch in made]

    assert batches([(3, 8, 9), (3, 5, 7), (3, 6, 2), (3, 6, 2)]) == [(2, 8, 9), (2, 6, 2)]
    assert batches([(3, 6, 2), (3, 8, 1)], "image") == [(2, 8, 2)]
    assert batches([(2, 8, 9), (5, 8, 9), (3, 8, 9), (3, 8, 9)]) == [(2, 5), (2, 3)]
    with pytest.raises(ValueError, match=r"sample 1 .*looks like a CHW image.*dims=\[0\]"):
        batches([(3, 8, 9), (5, 8, 9)])
    assert batches([(3, 8, 9), (5, 8, 9)], dims=[0]) == [(2, 5)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cut", [{}, {"max_length": 7000}, {"max_length": 7000, "keep": "end"}])
def test_long_rows_are_padded_as_lists_are(side, cut):
    rows = [np.arange(length) for length in (9000, 0, 5001, 7000)]
    padded = collate.Padded(side, value=-1, multiple=16, **cut)
    for got, expected in zip(padded(rows), padded([row.tolist() for row in rows]), strict=True):
        assert got.dtype == expected.dtype and np.array_equal(got, expected)


@pytest.mark.parametrize("width", [1, 2, 31, 32, 97])
def test_chw_views_of_hwc_memory_stack_as_numpy_does(width):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 100, 3), np.uint8)[:, :, :width]
    views = [each.transpose(2, 0, 1) for each in (pixels[0], pixels[1, ::-1], pixels[2, :, ::-1])]
    (batch,) = loader([{"image": view} for view in views], 3, sampler=samplers.Sequential())
    assert np.array_equal(batch["image"], np.stack(views))


def test_padded_counts_axes_from_the_end():
    mels = [torch.rand(5, 3), torch.rand(5, 7)]
    expected = torch.nn.utils.rnn.pad_sequence([mel.T for mel in mels], batch_first=True).mT
    for dims in ([-1], [1, -1]):
        values, mask = collate.Padded(dims=dims)([*mels, None])
        assert torch.equal(values[:2], expected) and mask.sum(dim=1).tolist() == [3, 7, 0]
    assert collate.Padded(dims=[-1])([[1], [2, 3]]).values.tolist() == [[1, 0], [2, 3]]
    assert collate.Padded(dims=[-2, -1])([torch.ones(2, 3, 1), torch.ones(2, 1, 4)]).mask.shape == (
        2,
        3,
        4,
    )
    with pytest.raises(ValueError, match=r"dims=\[-3\] does not fit"):
        collate.Padded(dims=[-3])(mels)
