import io
import itertools

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import raydl
from examples.movies import write_video
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, ArgumentTypeError, BadImage
from raydl.imaging import ops
from raydl.imaging.backends.base import Job
from raydl.transforms.internal.chain import Chain
from tests.helpers.layouts import write
from tests.helpers.pixels import apply, as_pillow_shows, assert_close, on_both_paths, recorded
from tests.helpers.support import check_resumes_anywhere, encode, loader, photo, rows
from tests.imaging.test_headers import exif

SIZES = [(32, 32), (24, 48), (48, 24), (28, 36)]
RESIZE = T.ResizeToBucket(SIZES)
WIDE = {"image": encode(photo(60, 200))}
TALL = {"image": encode(photo(250, 70))}


def scaled_whole(file, bucket):
    image = as_pillow_shows(file)
    height, width = image.shape[1:]
    if bucket[0] / height >= bucket[1] / width:
        return F.resize(image, [bucket[0], int(bucket[0] * width / height)])
    return F.resize(image, [int(bucket[1] * height / width), bucket[1]])


def assert_is_the_stated_crop(sample, whole):
    crop = F.crop(whole, *sample["crop_top_left"].tolist(), *sample["image"].shape[1:])
    assert_close(sample["image"], crop, mean=0.7, most=3)


@on_both_paths
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_it_covers_the_bucket_and_states_its_crop(orientation, path):
    shapes = [(60, 200), (250, 70), (50, 53), (10, 14), (24, 48)] * 3
    files = [encode(photo(*shape), exif=exif(orientation)) for shape in shapes]
    samples = apply([T.Decode(), RESIZE], [{"image": file} for file in files], path)
    for file, sample in zip(files, samples, strict=True):
        height, width = as_pillow_shows(file).shape[1:]
        bucket = min(SIZES, key=lambda size: abs(np.log(size[1] / size[0] * height / width)))
        assert sample["image"].shape[1:] == bucket
        assert sample["original_size"].tolist() == [height, width]
        assert_is_the_stated_crop(sample, scaled_whole(file, bucket))
    assert len({tuple(sample["crop_top_left"]) for sample in samples[::5]}) > 1


@pytest.mark.parametrize("shape", [(60, 201), (251, 70), (47, 49), (40, 40)])
def test_one_square_bucket_is_torchvisions_resize_and_centre_crop(shape):
    file = encode(photo(*shape))
    (sample,) = apply([T.Decode(), T.ResizeToBucket([(32, 32)], "center")], [{"image": file}])
    whole = F.resize(as_pillow_shows(file), [32])
    assert_close(sample["image"], F.center_crop(whole, [32, 32]), mean=0.1, most=1)
    assert sample["crop_top_left"].tolist() == [round((side - 32) / 2) for side in whole.shape[1:]]


def test_a_random_crop_reaches_every_place():
    image = np.zeros((24, 52, 3), np.uint8)
    corners = {tuple(each["crop_top_left"]) for each in apply([RESIZE], [{"image": image}] * 60)}
    assert corners == {(0, left) for left in range(5)}


@pytest.mark.parametrize("raw", [WIDE, TALL], ids=["wide", "tall"])
@pytest.mark.parametrize(
    ("later", "on_the_whole"),
    [
        ([T.RandomHorizontalFlip(1)], F.horizontal_flip),
        ([T.RandomVerticalFlip(1)], F.vertical_flip),
        ([T.Map(lambda sample: sample), T.RandomHorizontalFlip(1)], F.horizontal_flip),
        ([T.Map(torch.clone, field="image"), T.RandomHorizontalFlip(1)], F.horizontal_flip),
        ([T.RandomCrop(16), T.Compose([T.RandomHorizontalFlip(1)])], F.horizontal_flip),
        ([T.Rotate90()], lambda whole: whole.rot90(1, (1, 2))),
        ([T.Pad(3), T.Crop(4, 5, 20, 20)], lambda whole: whole),
    ],
)
def test_the_corner_follows_later_steps(raw, later, on_the_whole):
    whole = on_the_whole(scaled_whole(raw["image"], SIZES[1 if raw is WIDE else 2]))
    for sample in apply([T.Decode(), RESIZE, *later], [raw] * 4):
        assert_is_the_stated_crop(sample, whole)
        assert sample["original_size"].tolist() == [*as_pillow_shows(raw["image"]).shape[1:]]


@pytest.mark.parametrize(
    "flip",
    [
        T.Map(v2.RandomHorizontalFlip(1), field="image"),
        T.Map(v2.RandomHorizontalFlip(1)),
        T.Albumentations(A.HorizontalFlip(p=1)),
    ],
)
def test_a_flip_that_the_corner_cannot_follow_is_refused(flip):
    with pytest.raises(ArgumentError, match=r"crop_top_left cannot follow .* before ResizeToB"):
        apply([T.Decode(), RESIZE, flip], [WIDE])
    apply([T.Decode(), flip, RESIZE], [WIDE])


@pytest.mark.parametrize(
    "later",
    [
        T.Map(v2.ColorJitter(0.2), field="image"),
        T.Albumentations(A.InvertImg(p=1)),
        T.RandomRotation(5),
        T.RandAugment(),
        T.Cast("float32", field="crop_top_left"),
        T.MixUp(num_classes=2),
        T.Mosaic(32),
    ],
)
def test_steps_that_leave_the_corner_as_it_is(later):
    samples = [WIDE | {"label": 1}] * 4
    (before,) = loader(samples, 4, transform=[T.Decode(), RESIZE])
    (after,) = loader(samples, 4, transform=[T.Decode(), RESIZE, later])
    assert after["crop_top_left"].tolist() == before["crop_top_left"].tolist()


def test_assign_agrees_at_every_border_in_either_precision():
    resize = T.ResizeToBucket([(3, 4), (4, 3), (4, 12), (12, 4), (1, 12), (8, 27)])
    shapes = list(itertools.product(range(1, 37), repeat=2))
    shapes += [(7001 + more, 14002 + 2 * more + off) for more in range(30) for off in (-1, 0, 1)]
    raw = [{"image": np.broadcast_to(np.uint8(0), shape)} for shape in shapes]
    chosen = [row["image"].size for row in Chain([resize]).record(raw, [0] * len(raw), None)]
    heights, widths = np.array(shapes).T
    in_float32 = torch.tensor(widths) / torch.tensor(heights)
    for ratios in (widths / heights, (widths / heights).astype(np.float32), in_float32):
        assert [resize.sizes[number] for number in resize.assign(ratios)] == chosen
    assert resize.assign([1, 2, 0.5, 6]).tolist() == [0, 2, 1, 5]  # The first three are ties.


@pytest.mark.parametrize(
    "earlier",
    [
        [],
        [T.Resize(17)],
        [T.Rotate90()],
        [T.RandomResizedCrop(20)],
        [T.Map(torch.clone, field="image")],
        [T.Views({"image": [T.RandomHorizontalFlip()]})],
    ],
)
@pytest.mark.parametrize("orientation", [1, 8])
def test_neither_max_side_nor_other_steps_change_the_bucket(earlier, orientation):
    resize = T.ResizeToBucket([(24, 32), (32, 24)])
    file = encode(photo(100, 99), exif=exif(orientation))  # Halved, it is a square.
    upright = [100, 99] if orientation == 1 else [99, 100]
    (sample,) = apply([T.Decode(max_side=50), *earlier, resize], [{"image": file}])
    assert sample["original_size"].tolist() == upright
    assert sample["image"].shape[1:] == resize.sizes[resize.assign([upright[1] / upright[0]])[0]]


def test_it_is_one_resize_of_a_decoded_region():
    steps = [T.Decode(), T.ResizeToBucket([(32, 32)]), T.RandomHorizontalFlip(1), T.ToFloat()]
    (sample,) = Chain(steps).record([{"image": encode(photo(64, 640))}], [0], None)
    job = Job.of(sample["image"])
    assert job.jpeg and [type(op) for op in job.passes] == [ops.Levels]
    assert job.frame.needed().width < 80


def test_a_centre_crop_takes_no_draws():
    flips = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    for key in range(8):
        centred = [T.Decode(), T.ResizeToBucket(SIZES, "center"), *flips]
        alone = recorded([T.Decode(), *flips], WIDE["image"], key)
        assert recorded(centred, WIDE["image"], key)[2:] == alone


def test_labels_and_conditioning_images_follow():
    mask = np.zeros((60, 160), np.uint8)
    mask[10:40, 60:100] = 1
    picture = Image.fromarray(mask * 255)
    raw = {
        "edges": encode(picture.resize((320, 120), Image.Resampling.NEAREST), "PNG"),
        "image": encode(picture, "PNG"),
        "mask": mask,
        "boxes": [[60, 10, 100, 40]],
    }
    both = ["image", "edges"]
    steps = [
        T.Decode(boxes="boxes", masks="mask"),
        T.Decode("edges"),
        T.ResizeToBucket(SIZES, field=both),
        T.RandomHorizontalFlip(field=both),
    ]
    for sample in apply(steps, [raw] * 6):
        assert sample["original_size"].tolist() == [60, 160]
        for white in (sample["image"][0] > 127, sample["edges"][0] > 127, sample["mask"] > 0):
            ys, xs = white.nonzero().T
            around = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert np.allclose(sample["boxes"][0], around, atol=0.01)
    with pytest.raises(BadImage, match=r"'edges' is 250x70, but .* 60x160"):
        apply(steps, [raw | {"edges": TALL["image"]}])


def test_clips(tmp_path):
    frames = np.stack([np.asarray(photo(32, 96, seed)) for seed in range(3)])
    write_video(tmp_path / "a.mp4", frames)
    raw = {"video": (tmp_path / "a.mp4").read_bytes()}
    decode = T.DecodeVideo(frames=3, stride=1)
    (whole,) = apply([decode], [raw])
    (batch,) = loader([raw] * 2, 2, transform=[decode, RESIZE, T.RandomHorizontalFlip(1)])
    assert batch["original_size"].tolist() == [[32, 96]] * 2
    flipped = F.resize(whole["video"], [24, 72]).flip(-1)
    for clip, corner in zip(batch["video"], batch["crop_top_left"].tolist(), strict=True):
        assert_close(clip, F.crop(flipped, *corner, 24, 48), mean=0.7, most=3)


def test_the_frames_of_a_window_get_one_crop():
    windows = sources.Windows([WIDE] * 4, episodes=[4], offsets={"image": [-1, 0]})
    (batch,) = loader(windows, 4, transform=[T.Decode(), RESIZE, T.RandomHorizontalFlip()])
    assert batch["image"].shape == (4, 2, 3, 24, 48) and batch["crop_top_left"].shape == (4, 2)
    assert torch.equal(batch["image"][:, 0], batch["image"][:, 1])


def test_a_tuple_gains_two_items():
    pairs = [(Image.open(io.BytesIO(WIDE["image"])), 7)] * 2
    ((images, labels, sizes, corners),) = loader(pairs, 2, transform=[RESIZE])
    assert images.shape == (2, 3, 24, 48) and labels.tolist() == [7, 7]
    assert sizes.tolist() == [[60, 200]] * 2 and corners.dtype == torch.int64


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    sizes = [(40, 90), (90, 40), (50, 50), (41, 100), (45, 48)] * 3
    files = {f"{n:02}.jpg": encode(photo(*size, seed=n)) for n, size in enumerate(sizes)}
    return sources.ImageFolder(write(tmp_path_factory.mktemp("shapes"), files))


def bucketed(shapes, **options):
    sampler = samplers.Grouped(RESIZE.assign(shapes.aspect_ratios))
    steps = [T.Decode(max_side=64), RESIZE, T.RandomHorizontalFlip(), T.Normalize(0.5, 0.5)]
    return loader(shapes, 4, **{"sampler": sampler, "transform": steps, **options})


def test_batches_are_the_same_on_any_ranks_and_from_the_cache(shapes):
    check_resumes_anywhere(lambda: bucketed(shapes), steps=6, worlds=(3, 4))
    plain = bucketed(shapes)
    with bucketed(shapes, readers=raydl.Readers(per_shard=0, cache="8MB")) as cached:
        for _ in range(3):
            assert list(map(rows, cached)) == list(map(rows, plain))
        assert cached.metrics()["cache_hits"] > 0
    assert plain.show(4).width > 0


def test_mixed_buckets_are_an_error_that_names_the_way_out(shapes):
    with pytest.raises(ArgumentError, match=r"has size .*Grouped\(resize.assign") as caught:
        list(bucketed(shapes, sampler=None))
    assert "Give all images one size" not in str(caught.value)
    assert len(list(bucketed(shapes, sampler=None, collate={"image": collate.Padded()}))) == 4


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: T.ResizeToBucket((512, 512)), ArgumentTypeError, "list of .height, width"),
        (lambda: T.ResizeToBucket([]), ArgumentTypeError, "list of .height, width"),
        (lambda: T.ResizeToBucket([(8, 0)]), ArgumentError, "at least 1"),
        (lambda: T.ResizeToBucket([(8, 12), (16, 24)]), ArgumentError, "same aspect ratio"),
        (lambda: T.ResizeToBucket(SIZES, "top"), ArgumentError, "crop must be"),
        (lambda: RESIZE.assign([1, np.nan]), ArgumentError, "Aspect ratio 1 is nan"),
        (lambda: RESIZE.assign(np.ones(2, np.float16)), ArgumentTypeError, "float16"),
        (lambda: RESIZE.assign([(4, 3)]), ArgumentError, "flat"),
        (lambda: loader([WIDE], 1, transform=[RESIZE]), ArgumentError, "Put Decode"),
        (lambda: loader([WIDE], 1, transform=[T.Decode(), RESIZE, RESIZE]), ArgumentError, "overw"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
