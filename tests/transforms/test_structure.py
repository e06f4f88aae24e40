"""Nested samples, schemas, and the transforms that rearrange or run user code."""

import itertools
import random

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import raydl
from examples import cameras
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.core import tree
from tests.helpers.pixels import apply, as_pillow_shows, assert_close, images, on_both_paths
from tests.helpers.support import check_resumes_anywhere, encode, loader, photo, rows, run_script

FILE = encode(photo())


def scene(index):
    cam = {"image": FILE, "K": np.eye(3, dtype=np.float32) * index, "name": "é" * index}
    return {"cams": [cam, dict(cam)], "pose": (index, [0.5, 1.5]), "raw": b"", "ok": index > 0}


def first(source, steps=(), size=2, **options):
    return next(
        iter(loader(source, size, transform=steps, sampler=samplers.Sequential(), **options))
    )


def scenes(schema=None):
    return sources.Function(scene, 4, schema)


def test_a_batch_has_its_samples_structure():
    batch = first(scenes(), [T.Decode(), T.Resize((6, 8))])
    assert type(batch["cams"]) is list and type(batch["pose"]) is tuple
    assert batch["cams"][1]["image"].shape == (2, 3, 6, 8) and batch["cams"][0]["name"] == ["", "é"]
    assert batch["cams"][0]["K"].dtype == torch.float32 and batch["raw"] == [b"", b""]
    assert batch["pose"][1].tolist() == [[0.5, 1.5]] * 2 and batch["ok"].tolist() == [False, True]


def test_nested_fields_in_other_formats():
    made = loader(scenes(), 2, sampler=samplers.Sequential(), collate={"pose.1": collate.Ragged()})
    frame = next(iter(made.iterator().iter_batches(batch_format="pandas")))
    assert list(frame["cams.1.name"]) == ["", "é"] and list(frame["pose.1"][1]) == [0.5, 1.5]
    row = list(made.iterator().iter_rows())[1]
    assert row["cams"][0]["name"] == "é" and row["pose"][1].tolist() == [0.5, 1.5]


def test_samples_that_differ_in_structure():
    with pytest.raises(ValueError, match=r"sample 1 in field 'cams' .*sequence of 2.*List"):
        first([{"cams": [{"x": 1}] * n} for n in (1, 2)])
    with pytest.raises(ValueError, match="sample 1 has structure"):
        first([{"x": 1}, {"y": 1}])
    with pytest.raises(ValueError, match="sample 1 in field 'x' is None"):
        first([{"x": 1}, {"x": None}])


@pytest.mark.parametrize(
    ("field", "resized"),
    [
        ("image", [0, 1]),
        ("cams.image", [0, 1]),
        ("cams.*.image", [0, 1]),
        ("cams.1.image", [1]),
        (["0.image"], [0]),
    ],
)
def test_ways_to_name_a_field(field, resized):
    batch = first(scenes(), [T.Decode(), T.Resize(6, field=field)])
    assert [n for n, cam in enumerate(batch["cams"]) if cam["image"].shape[2] == 6] == resized


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            [T.Decode(), T.Resize(8, field="img")],
            r"transform\[1\], Resize: .*'img'.*'cams.0.image'",
        ),
        ([T.Decode(boxes="boxes")], "'boxes' beside 'cams.0.image'.*'image', 'K', 'name'"),
        ([T.Select("pose"), T.Decode()], r"transform\[1\].*'pose.0', 'pose.1'\."),
        ([T.Rename({"image": "jpg"}), T.Decode()], "no field 'image'"),
        ([T.Rename({"image": "K"})], "one name"),
        ([T.Cast(float, "name")], "Lookup"),
        ([T.Decode("name")], "holds a string"),
        ([T.Decode(mode="RGBA"), T.ColorJitter(0.1)], "4 channels"),
        ([T.Decode(), T.Grayscale(), T.Normalize((0, 0, 0), 1)], "3 values for 1"),
        ([T.Map(lambda s: {"jpg": s["cams"][0]["image"]}), T.Resize(8, field="jpg")], "Put Decode"),
        ([T.Decode(), T.Map(torch.neg, "image"), T.Cast(int, "k")], "no field 'k'"),
        ([v2.Resize(8)], r"Map\(fn, field="),
    ],
)
def test_steps_that_do_not_fit_fail_when_the_loader_is_built(steps, message):
    with pytest.raises(raydl.RaydlError, match=message):
        loader(scenes(), 2, transform=steps)


def test_checking_a_map_loads_no_dali(folder):
    code = """
import sys, raydl
from raydl import transforms as T
steps = [T.Decode(), T.Resize(8), T.Map(lambda s: {"x": s["image"]}), T.ToFloat(field="x")]
raydl.Loader(raydl.sources.ImageFolder(sys.argv[1]), global_batch_size=4, transform=steps)
assert "nvidia.dali" not in sys.modules
"""
    run_script(code, folder)


SCHEMA = {
    "cams": [{"image": bytes, "K": sources.Array(torch.float64, (3, None)), "name": str}],
    "pose": ("float32", [np.float16]),
    "raw": object,
    "ok": bool,
}


def test_a_declared_schema_casts_and_needs_no_sample():
    batch = first(scenes(SCHEMA))
    dtypes = [batch["cams"][1]["K"].dtype, *(part.dtype for part in batch["pose"])]
    assert dtypes == [torch.float64, torch.float32, torch.float16]
    with pytest.raises(ValueError, match="Put Decode"):
        loader(sources.Function(lambda _: 1 / 0, 4, SCHEMA), 2, transform=[T.Resize(8)])
    empty = sources.Function(
        lambda _: {"boxes": []}, 1, {"boxes": sources.Array("float32", (None, 4))}
    )
    assert empty[0]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ok": str}, "'ok' is bool, but the schema has a string"),
        ({"pose": (int, [int])}, "'pose.1' does not fit.*int64 cannot hold 0.5"),
        ({"pose": (int, sources.Array(float, 3))}, r"shape is \(2,\)"),
        ({"cams": SCHEMA["cams"] * 3}, "has 2 items, but the schema has 3"),
        ({"extra": int}, "but the schema has .*'extra'"),
    ],
)
def test_a_sample_that_breaks_its_schema(change, message):
    with pytest.raises(raydl.SampleError, match=message):
        first(scenes(SCHEMA | change))


def test_select_and_rename():
    batch = first(scenes(), [T.Select("K", "pose.0"), T.Rename({"K": "k", "cams": "views"})])
    assert tree.map_leaves(batch, lambda *_: 0) == {
        "views": [{"k": 0}, {"k": 0}],
        "pose": (0,),
    }
    assert first([(1, 2), (3, 4)], [T.Rename({0: "x", 1: "y"})])["y"].tolist() == [2, 4]
    swapped = first(
        sources.Table({"a": [1, 1], "b": [2, 2]}), [T.Rename({"a": ["b", "c"], "b": "a"})]
    )
    swapped["b"] += 5
    assert [swapped[name][0] for name in "abc"] == [2, 6, 1]


@pytest.mark.parametrize("wrap", [sources.Table, lambda data: list(sources.Table(data))])
def test_lookup_gives_lists_of_any_length_their_numbers(wrap):
    data = {"words": [["b", "a", "?"], [], ["a"]], "ids": [[7], [9, 7], []], "n": [4, 5, 6]}
    steps = [T.Lookup(["a", "b"], "words", default=-1), T.Lookup([9, 7], "ids")]
    padded = dict.fromkeys(["words", "ids"], collate.Padded(value=-9, mask=False))
    order = samplers.Sequential()
    (batch,) = loader(wrap(data), 3, transform=steps, collate=padded, sampler=order)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "words": [[1, 0, -1], [-9, -9, -9], [0, -9, -9]],
        "ids": [[1, -9], [0, 1], [-9, -9]],
        "n": [4, 5, 6],
    }


@pytest.mark.parametrize("wrap", [sources.Table, lambda data: list(sources.Table(data))])
def test_cast_and_lookup_agree_on_columns_and_rows(wrap):
    data = {"x": [1.9, -2.5], "word": ["b", "?"], "raw": [b"a", b"b"], "ids": [[10, 30], [20, 10]]}
    steps = [
        T.Cast(torch.int32, "x"),
        T.Lookup(["a", "b"], ["word", "raw"], default=-1),
        T.Lookup({10: 0.5, 20: 1.5}, "ids", 0),
    ]
    batch = first(wrap(data), steps)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "x": [1, -2],
        "word": [1, -1],
        "raw": [0, 1],
        "ids": [[0.5, 0], [1.5, 0.5]],
    }
    with pytest.raises(raydl.SampleError, match=r"Sample 1 .*'\?' is not in the table"):
        first(wrap(data), [T.Lookup(["b"], "word")])
    with pytest.raises(raydl.SampleError, match="Sample 1 .*uint8 cannot hold -2.5"):
        first(wrap(data), [T.Cast("uint8", "x")])


def test_views_share_their_draws_unless_told_not_to():
    for step in (
        T.RandomResizedCrop,
        lambda size, **options: T.Map(v2.RandomResizedCrop(size), "image", **options),
    ):
        for shared in (True, False):
            one, other = (
                cam["image"]
                for cam in first(scenes(), [T.Decode(), step(8, shared=shared)])["cams"]
            )
            assert one.equal(other) == shared and not one[0].equal(one[1])


def test_one_image_feeds_two_outputs(photos):
    both = ["weak", "strong"]
    steps = [
        T.Decode(),
        T.RandomResizedCrop(8),
        T.Rename({"image": both}),
        T.Grayscale(3, field="strong"),
    ]
    batch = first(photos, steps)
    assert_close(batch["strong"], v2.Grayscale(3)(batch["weak"]), mean=0.05)
    batch = first(
        photos,
        [
            T.Rename({"image": both}),
            T.Decode(both),
            T.RandomResizedCrop(8, field=both, shared=False),
        ],
    )
    assert not batch["weak"].equal(batch["strong"])


def test_a_map_cannot_change_the_source():
    def double(sample):
        sample["x"] *= 2
        sample["y"].append(0)
        return sample

    data = [{"x": np.ones(2), "y": [1]}]
    for _ in range(2):
        batch = first(data, [T.Map(double)], size=1)
        assert (batch["x"].tolist(), batch["y"].tolist()) == ([[2, 2]], [[1, 0]])
    with pytest.raises(raydl.SampleError, match="returned None"):
        first(data, [T.Map(lambda sample: None)])


def jitter(sample):
    return {**sample, "noise": np.array([random.random(), np.random.rand(), torch.rand(())])}


def test_randomness_in_a_map_is_the_same_on_any_world_and_after_a_resume(photos, cluster):
    steps = [
        T.Decode(),
        T.Resize((12, 12)),
        T.Map(v2.RandAugment(), "image"),
        T.Map(jitter),
        T.ToFloat(),
    ]
    run = check_resumes_anywhere(lambda: loader(photos, 8, transform=steps), 6)
    assert len({row for step in run for row in step[2]}) == 26 + 16
    with loader(photos, 8, transform=steps, readers=raydl.Readers(per_shard=1, threads=2)) as made:
        assert [rows(batch) for batch in made] == [step[2] for step in run[:4]]


@on_both_paths
def test_dali_operators(path):
    from nvidia.dali import fn

    steps = [
        T.Decode(),
        T.CenterCrop(40),
        T.ToFloat(),
        T.Dali(lambda image: fn.flip(image)[:10]),
        T.Pad(1),
    ]
    expected = v2.Pad(1)((v2.CenterCrop(40)(as_pillow_shows(FILE)) / 255).flip(2)[:, :10])
    for image in images(
        steps, [FILE, encode(v2.functional.to_pil_image(as_pillow_shows(FILE)), "PNG")], path
    ):
        assert_close(image, expected, mean=1e-6)
    with pytest.raises(ValueError, match="cannot follow"):
        apply([T.Decode(boxes="b"), *steps[1:]], [{"image": FILE, "b": []}], path)


def test_the_camera_example_s_batches():
    made = cameras.make_loader(cameras.Drives([3, 4, 2, 5, 3]), raydl.Readers(per_shard=0))
    for before, after in itertools.pairwise(itertools.islice(made, 8)):
        assert after.first.equal(after["time"] == 0)
        for old, new in zip(before["cams"], after["cams"], strict=True):
            assert (old["K"] == new["K"]).flatten(1).all(1)[~after.first].all()
            assert new["boxes_mask"].equal(new["labels"] >= 0)


@pytest.mark.slow
def test_the_camera_example_trains(cluster, tmp_path):
    figures = cameras.fit(str(tmp_path))
    assert figures["last_loss"] < figures["first_loss"] and 15 < figures["resets"] < 40


def test_dali_s_own_random_operators_are_refused():
    from nvidia.dali import fn

    flip = T.Dali(lambda image: fn.flip(image, horizontal=fn.random.coin_flip()))
    for step, name in ((flip, "random.CoinFlip"), (T.Dali(fn.noise.gaussian), "noise.Gaussian")):
        with pytest.raises(ValueError, match=f"{name} draws numbers"):
            images([T.Decode(), step], [FILE])
    assert images([T.Decode(), T.Dali(lambda image: (image * 2 // 3)[1:])], [FILE])
