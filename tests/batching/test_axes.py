"""Cameras and frames stack to axes of the batch, with the values that they have as lists."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.batching import image_stacking
from raydl.collate.base import collation_of
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, join
from raydl.core.tree import Axis
from raydl.errors import ArgumentError
from raydl.imaging import native
from raydl.runtime import devices
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.support import encode, loader, photo

COUNT, CAMERAS, FRAMES = 8, 3, 2
CROP = T.RandomResizedCrop((12, 16), shared=False)
NORMALIZE = T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
STEPS = [T.Decode(), CROP, NORMALIZE]
STACK = {"image": collate.Images()}
K = np.array([[40.0, 0, 20], [0, 40, 12], [0, 0, 1]])


def jpeg(*numbers):
    return encode(photo(24, 40, numbers))


def camera(row, number):
    return {
        "image": jpeg(row, number),
        "K": K * (number + 1),
        "extrinsics": np.eye(4, dtype=np.float32) * number,
        "mask": np.random.default_rng((row, number)).integers(0, 9, (24, 40), np.uint8),
        "boxes": np.tile([[2.0, 2, 30, 20]], ((row + number) % 3, 1)),
        "name": f"camera {number}",
        "number": number,
    }


def lists(kind=list):
    return [{"image": kind(jpeg(r, c) for c in range(CAMERAS)), "label": r} for r in range(COUNT)]


def first(rows, transform=STEPS, size=COUNT, **options):
    return next(
        iter(loader(rows, size, transform=transform, sampler=samplers.Sequential(), **options))
    )


def as_lists(transform=STEPS):
    return torch.stack(first(lists(), transform)["image"], 1)


@pytest.fixture
def copies(monkeypatch):
    made = []
    copy_image = image_stacking.copy_image
    monkeypatch.setattr(image_stacking, "copy_image", lambda *a: made.append(copy_image(*a)))
    return made


def test_a_list_stays_a_list_unless_it_is_named(copies):
    assert [image.shape for image in first(lists())["image"]] == [(COUNT, 3, 12, 16)] * CAMERAS
    assert isinstance(first(lists(), collate=collate.Images())["image"], list)
    assert torch.equal(first(lists(), collate=STACK)["image"], as_lists())
    assert torch.equal(first(lists(tuple), collate=STACK)["image"], as_lists())
    assert torch.equal(first(lists(Axis))["image"], as_lists())
    nhwc = first(lists(), collate={"image": collate.Images("NHWC")})["image"]
    assert torch.equal(nhwc, as_lists().movedim(2, -1))
    assert not (copies and native.IS_BUILT)


@pytest.mark.parametrize("readers", [0, pytest.param(2, marks=pytest.mark.ray)])
@pytest.mark.parametrize("container", ["list", "dict"])
def test_all_that_lies_beside_a_camera_stacks_alike(container, readers, request):
    if readers:
        request.getfixturevalue("cluster")
    rows = [{"cams": [camera(row, number) for number in range(CAMERAS)]} for row in range(COUNT)]
    if container == "dict":
        rows = [{"cams": dict(zip("zxy", row["cams"], strict=True))} for row in rows]
        rows[3]["cams"] = dict(sorted(rows[3]["cams"].items()))
    steps = [T.Decode(boxes="boxes", masks="mask", intrinsics="K"), CROP, NORMALIZE]
    padded = {"cams.*.boxes" if container == "list" else "boxes": collate.Padded(multiple=2)}
    apart = first(rows, steps, collate=padded)["cams"]
    apart = list(apart.values()) if container == "dict" else apart
    options = {"readers": raydl.Readers(per_shard=readers)}
    cams = first(rows, steps, collate={"cams": collate.Images(), **padded}, **options)["cams"]
    assert cams.pop("name") == [[f"camera {number}" for number in range(CAMERAS)]] * COUNT
    assert cams["boxes"].shape == (COUNT, CAMERAS, 2, 4)
    assert {*cams, "name"} == set(apart[0])
    for name, value in cams.items():
        assert torch.equal(value, torch.stack([cam[name] for cam in apart], 1)), name


@pytest.mark.parametrize("collator", [None, collate.Padded(), collate.List(), collate.Images()])
def test_pieces_join_to_the_same_batch(collator):
    rows = [
        {"steps": Axis({"x": np.full(2, r + t), "t": t, "name": "a"} for t in range(3))}
        for r in range(4)
    ]
    collation = collation_of(collator)
    pool = BufferPool(0)
    whole = collation(Columns.of_rows(rows), pool)
    pieces = [collation(Columns.of_rows(part), pool, "piece") for part in (rows[:1], rows[1:])]
    assert whole.fields["steps"]["t"].shape == (4, 3)
    assert repr(collation(join(pieces), pool, "joined")) == repr(whole)


def test_labels_that_are_lists_of_their_own_stack():
    rows = [
        {name: [camera(row, number)[name] for number in range(CAMERAS)] for name in camera(0, 0)}
        for row in range(COUNT)
    ]
    names = ["image", "K", "mask", "extrinsics"]
    steps = [T.Select(names), T.Decode(masks="mask", intrinsics="K"), CROP]
    batch = first(rows, steps, collate={("image", "extrinsics"): collate.Images()})
    shapes = [(3, 12, 16), (3, 3), (4, 4), (12, 16)]
    assert [value.shape for value in batch.values()] == [(COUNT, CAMERAS, *s) for s in shapes]


def test_frames_of_cameras(copies):
    def rows(kind):
        return [
            {
                "cams": [
                    {"image": kind(jpeg(r, c, t) for t in range(FRAMES))} for c in range(CAMERAS)
                ]
            }
            for r in range(COUNT)
        ]

    apart = [torch.stack(cam["image"], 1) for cam in first(rows(list))["cams"]]
    for kind in (list, Axis):
        stacked = first(rows(kind), collate={"cams": collate.Images()})["cams"]["image"]
        assert stacked.shape == (COUNT, CAMERAS, FRAMES, 3, 12, 16)
        assert torch.equal(stacked, torch.stack(apart, 1))
    assert torch.equal(first(rows(Axis))["cams"][1]["image"], apart[1])
    assert not (copies and native.IS_BUILT)


def test_a_dict_within_a_list_is_an_axis_if_it_is_named_too(copies):
    frames = [{"cams": {name: {"image": jpeg(t, ord(name))} for name in "zxy"}} for t in (0, 1)]
    rows = [{"frames": frames}] * COUNT
    apart = first(rows, collate={"frames": collate.Images()})["frames"]["cams"]
    stacked = first(rows, collate={("frames", "cams"): collate.Images()})["frames"]["cams"]
    assert torch.equal(stacked["image"], torch.stack([apart[name]["image"] for name in "zxy"], 2))
    assert not (copies and native.IS_BUILT)


def test_clips_of_cameras(tmp_path, copies):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=40, height=24)
        for number in range(6):
            file.mux(stream.encode(av.VideoFrame.from_image(photo(24, 40, number))))
        file.mux(stream.encode())
    rows = [{"video": [(tmp_path / "a.mp4").read_bytes()] * CAMERAS}] * 2
    steps = [T.DecodeVideo(frames=FRAMES), CROP, NORMALIZE]
    stacked = first(rows, steps, 2, collate={"video": collate.Images()})["video"]
    assert not (copies and native.IS_BUILT)
    listed = first(rows, steps, 2, collate=lambda rows: [row["video"] for row in rows])
    assert stacked.shape == (2, CAMERAS, FRAMES, 3, 12, 16)
    assert torch.equal(stacked, torch.stack(list(map(torch.stack, listed))))


@pytest.mark.parametrize("form", ["HWC", "CHW", "tensor", "Video", "column"])
def test_steps_take_a_stacked_array(form):
    pixels = first(lists(Axis), [T.Decode()])["image"]
    if form == "column":
        source = sources.Table({"image": pixels.numpy()})
    else:
        change = {
            "HWC": lambda images: images.movedim(1, -1).numpy(),
            "CHW": torch.Tensor.numpy,
            "tensor": torch.clone,
            "Video": tv_tensors.Video,
        }[form]
        source = [{"image": change(images)} for images in pixels]
    assert torch.equal(first(source, STEPS[1:])["image"], as_lists())
    assert torch.equal(first(source)["image"], as_lists())
    assert torch.equal(first(source, None, collate=STACK)["image"], pixels)
    mean, std = torch.tensor([NORMALIZE.mean, NORMALIZE.std])[..., None, None]
    torch.testing.assert_close(first(source, NORMALIZE)["image"], (pixels / 255 - mean) / std)


def test_a_map_may_stack_the_cameras_and_their_labels_still_follow():
    rows = [{**row, "K": [K] * CAMERAS} for row in lists()]
    decode = T.Decode(intrinsics="K")
    stack = T.Map(lambda sample: {**sample, "image": torch.stack(sample["image"])})
    batch = first(rows, [decode, stack, CROP, NORMALIZE])
    assert torch.equal(batch["image"], as_lists())
    assert torch.equal(batch["K"], first(rows, [decode, CROP])["K"])

    moved = T.Map(lambda sample: {"K": sample["K"], "x": {"image": torch.stack(sample["image"])}})
    assert first(rows, [decode, moved, NORMALIZE])["x"]["image"].shape[:2] == (COUNT, CAMERAS)
    with pytest.raises(ArgumentError, match="unclear which labels"):
        first(rows, [decode, moved, CROP])


SURVIVED = {
    "Rename": [T.Rename({"image": "x"}), T.Decode("x"), T.Rename({"x": "image"})],
    "Select": [T.Decode(), T.Select("image")],
    "Map of files": [T.Map(lambda s: {"x": s["image"]}), T.Rename({"x": "image"}), T.Decode()],
    "Map to a list": [T.Decode(), T.Map(list, field="image")],
    "Map of a sample": [T.Decode(), T.Map(lambda s: {"image": s["image"] + 0})],
    "batched Map": [T.Decode(), T.Map(dict, batched=True)],
    "torchvision": [T.Decode(), *[T.Map(v2.RandomHorizontalFlip(1))] * 2],
    "RandomApply": [T.Decode(), T.RandomApply([T.Map(torch.clone, field="image")], 1)],
}


@pytest.mark.parametrize("name", SURVIVED)
def test_an_axis_survives(name):
    crop = T.CenterCrop(8)
    expected = as_lists([T.Decode(), crop, NORMALIZE])
    assert torch.equal(first(lists(Axis), [*SURVIVED[name], crop, NORMALIZE])["image"], expected)


def test_user_code_sees_an_axis_stacked():
    flip = T.Map(v2.RandomHorizontalFlip(1), field="image")
    plain = first(lists(Axis), T.Decode())["image"]
    assert torch.equal(first(lists(Axis), [T.Decode(), flip])["image"], plain.flip(-1))
    mean = T.Map(lambda frames: frames.float().mean(0), field="image")
    assert torch.equal(first(lists(Axis), [T.Decode(), mean])["image"], plain.float().mean(1))
    views = first(lists(Axis), [T.Decode(), T.Views({"a": CROP, "b": []})])["image"]
    assert torch.equal(views["b"], plain)


def test_an_axis_survives_the_image_cache(tmp_path):
    for row, sample in enumerate(lists()):
        for number, file in enumerate(sample["image"]):
            (tmp_path / f"{row}-{number}.jpg").write_bytes(file)
    rows = [{"image": Axis(f"{r}-{c}.jpg" for c in range(CAMERAS))} for r in range(COUNT)]
    readers = raydl.Readers(per_shard=0, cache="8MB")
    steps = [T.Decode(root=tmp_path), T.CenterCrop(8), NORMALIZE]
    made = loader(rows, COUNT, transform=steps, sampler=samplers.Sequential(), readers=readers)
    for _ in range(2):
        (batch,) = made
        assert torch.equal(batch["image"], as_lists([T.Decode(), *steps[1:]]))


@pytest.mark.parametrize("way", ["numpy", "micro-batches", "upload", "gpu", "spread"])
def test_every_way_to_the_loop(way, monkeypatch):
    steps = [*STEPS, T.RandomErasing(shared=False), T.MixUp(num_classes=COUNT)]
    readers = raydl.Readers(per_shard=0)
    if way == "gpu":
        monkeypatch.setattr(devices, "choose", lambda *_: devices.Choice(StandInGpu(), "a test"))
    if way == "spread":
        monkeypatch.setattr("raydl.runtime.reader.is_spread", lambda _: True)
    options = {"sampler": samplers.Sequential(), "transform": steps, "readers": readers}
    expected = torch.stack(next(iter(loader(lists(), COUNT, **options)))["image"], 1)
    if way == "micro-batches":
        options["micro_batch_size"] = 3
    if way == "upload":  # The code for a device, run on the CPU.
        monkeypatch.setattr(
            "raydl.batching.targets._TensorMaker._finished",
            lambda _, images: images.finish_on_device(torch.from_numpy(images.pixels)),
        )
    made = loader(lists(), COUNT, collate=STACK, **options)
    batches = made.iterator().iter_batches() if way == "numpy" else made
    images = [torch.as_tensor(batch["image"]) for batch in batches]
    assert torch.equal(torch.cat(images), expected)


def test_other_sizes_and_counts_are_errors():
    rows = lists()
    rows[2]["image"][1] = encode(photo(20, 20))
    with pytest.raises(ArgumentError, match=r"sample 2 at item 1 .* size 20x20, .* Resize"):
        first(rows, T.Decode(), collate=STACK)
    rows[2]["image"].pop()
    with pytest.raises(ArgumentError, match=r"sample 2 in field 'image' has an item count of 2"):
        first(rows, collate=STACK)


def test_what_has_no_cameras_is_an_error():
    with pytest.raises(ArgumentError, match="no items to stack"):
        first([{"image": []}] * COUNT, collate=STACK)
    with pytest.raises(ArgumentError, match="hold different things"):
        first([{"cam": {"image": jpeg(0), "K": K}}] * COUNT, collate={"cam": collate.Images()})


def test_a_bad_camera_replaces_its_whole_sample():
    rows = lists()
    rows[2]["image"][1] = b"no image"
    batch = first(rows, [T.Decode(), T.CenterCrop(8)], collate=STACK, on_error="replace")
    assert torch.equal(batch["image"], as_lists([T.Decode(), T.CenterCrop(8)])[batch.indices])
