"""The native back end gives the reference's bytes, with every set of instructions."""

import io
import struct
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from raydl import _native, collate, sources
from raydl import transforms as T
from raydl.batching import image_stacking
from raydl.core.buffers import BufferPool
from raydl.core.failure import Failure
from raydl.imaging import native, ops
from raydl.imaging.backends import base
from raydl.imaging.backends.native import NativeBackend
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.fusion import Frame
from raydl.imaging.jpeg import indexes
from raydl.imaging.levels import apply_levels
from tests.helpers.jpegs import between, picture, random_jpeg, random_steps, random_window
from tests.helpers.pixels import NEEDS_LANCZOS
from tests.helpers.support import AUGMENT, encode, loader, photo, real_data, rows

LEVELS = ops.Levels((0.017, -0.3, 1 / 255), (-2.1, 0.0, 0.4))


@pytest.fixture(params=["avx512", "avx2", "portable"])
def kernels(request, monkeypatch):
    own = _native.Kernels(request.param)
    monkeypatch.setattr(native, "kernels", lambda: own)
    monkeypatch.setattr(indexes, "of_process", indexes.Indexes())
    return own


def assert_same(pictures, decodes_all=True):
    backend = NativeBackend()
    with pytest.MonkeyPatch.context() as patch:
        if decodes_all:
            patch.setattr(base, "decode_with_pillow", None)
        results = [
            each if isinstance(each, Failure) else each.chw() for each in backend.render(pictures)
        ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "IS_BUILT", False)
        for ours, theirs, own in zip(
            results, ReferenceBackend().render(pictures), pictures, strict=True
        ):
            if isinstance(theirs, Failure):
                assert str(ours.error) == str(theirs.error)
            else:
                assert ours.shape == theirs.chw().shape
                assert ours.tobytes() == theirs.chw().tobytes(), (own.origin_size, own.recorded)
    assert not (decodes_all and backend._decoders), "DALI was needed"


@pytest.mark.parametrize("mode", ["RGB", "BGR", "L"])
def test_generated_jpegs(kernels, mode):
    chance, pictures = np.random.default_rng(len(mode) + ord(mode[0])), []
    for _ in range(120):
        file = random_jpeg(chance)
        size = picture(file, []).size
        pictures += [picture(file, random_steps(chance, size), mode) for _ in range(4)]
    assert_same(pictures)


@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_shrunk_jpegs_have_the_pixels_of_pillow_s_draft(kernels, monkeypatch, shrink):
    monkeypatch.setattr(base, "decode_with_pillow", None)
    chance = np.random.default_rng(shrink)
    for _ in range(60):
        file = random_jpeg(chance, smallest=40, largest=200)
        draft = Image.open(io.BytesIO(file))
        draft.draft("RGB", (draft.width // shrink, draft.height // shrink))
        expected = np.asarray(draft.convert("RGB"))
        size = expected.shape[:2]
        for window in (random_window(chance, size), ops.Crop(0, 0, *size)):
            (ours,) = NativeBackend().render([picture(file, [window], shrink=shrink)])
            assert np.array_equal(ours.array, window.cut(expected))


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("size", [(17, 33), (18, 34), (32, 16), (1, 5)])
def test_every_single_pixel(kernels, subsampling, size):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    file = encode(Image.fromarray(noise), quality=95, subsampling=subsampling)
    pictures = [picture(file, [ops.Crop(*at, 1, 1)]) for at in np.ndindex(size)]
    assert_same(pictures)
    singly = [each.array for each in NativeBackend().render(pictures)]
    assert np.array_equal(np.reshape(singly, noise.shape), Image.open(io.BytesIO(file)))


def test_real_photos(kernels):
    chance = np.random.default_rng(0)
    files = [path.read_bytes() for path in sorted(real_data("flowers").glob("*/*.jpg"))]
    resize = ops.Resize(224, 224, "bilinear", True)
    assert_same([picture(f, [random_window(chance, picture(f, []).size), resize]) for f in files])


def test_pixels_of_any_layout(kernels):
    chance, pictures = np.random.default_rng(0), []
    for number in range(600):
        shape = (
            between(chance, 1, 90),
            between(chance, 1, 90),
            int(chance.choice([1, 2, 3, 3, 4])),
        )
        pixels = chance.integers(0, 256, shape, np.uint8)
        planar = np.ascontiguousarray(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
        view = [pixels, planar, pixels[::-1], planar[:, ::-1], pixels[:, ::2], planar[..., ::-1]][
            number % 6
        ]
        pictures.append(picture(view, random_steps(chance, view.shape[:2])))
    assert_same(pictures)


@pytest.mark.parametrize(
    ("filter", "antialias"),
    [
        ("bilinear", True),
        ("bilinear", False),
        ("bicubic", True),
        ("bicubic", False),
        pytest.param("lanczos", True, marks=NEEDS_LANCZOS),
    ],
)
def test_the_weights_of_every_scale(filter, antialias):
    noise = 255 * np.random.default_rng(0).integers(0, 2, (4, 5000, 3), np.uint8)
    sizes = [*((before, 224) for before in range(1, 700)), (5000, 1), (5000, 3), (2, 5000)]
    assert_same([picture(noise[:, :a], [ops.Resize(4, b, filter, antialias)]) for a, b in sizes])


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_planes_resize_at_every_scale(kernels, filter):
    planes = 255 * np.random.default_rng(0).integers(0, 2, (3, 7, 400), np.uint8)
    pictures = []
    for width in range(1, 400):
        steps = [ops.Resize(5, 70, filter, width % 3 > 0), ops.Flip(width % 2 == 0, False)]
        pictures.append(picture(planes.transpose(1, 2, 0)[:, :width], steps))
    assert_same(pictures)


def test_many_channels_each_resize_as_one_does(kernels):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 7), np.uint8)
    for size in [(33, 64), (9, 1)]:
        steps = [ops.Resize(*size, "bicubic", True)]
        (ours,) = NativeBackend().render([picture(pixels, steps)])
        planes = ReferenceBackend().render([picture(pixels[..., [n]], steps) for n in range(7)])
        assert np.array_equal(ours.array, np.dstack([plane.array for plane in planes]))


@pytest.mark.parametrize(("width", "offset"), [(224, 0), (224, 1), (223, 0)])
def test_the_levels_of_a_batch_that_outgrows_the_cache(kernels, width, offset):
    planes = np.random.default_rng(0).integers(0, 256, (30, 3, 224, width), np.uint8)
    memory = BufferPool(0).empty((planes.size + offset,), np.float32)
    out = memory[offset:].reshape(planes.shape).transpose(0, 2, 3, 1)
    images = planes.transpose(0, 2, 3, 1)
    apply_levels(images, LEVELS, out)
    assert np.array_equal(out, images * np.float32(LEVELS.gain) + np.float32(LEVELS.bias))


def test_longer_chains(kernels):
    chance, pictures = np.random.default_rng(0), []
    erase = ops.Cover(ops.Crop(0, 0, 1, 1), np.zeros(3, np.float32))
    endings = [[], [LEVELS], [LEVELS, erase], [ops.Levels(LEVELS.gain, (0.0,) * 3), erase]]
    for number in range(300):
        own = picture(random_jpeg(chance), [])
        for _ in range(2):
            turns = [[], [ops.Transpose()], [ops.Pad(1, 2, 3, 4, "constant", (9,))]]
            own = picture(own.origin.data, [*own.recorded, *turns[between(chance, 0, 2)]])
            for op in random_steps(chance, own.size, ("bilinear", "bicubic", "nearest")):
                own = own.then(op)
        pictures.append(picture(own.origin.data, [*own.recorded, *endings[number % 4]]))
    assert_same(pictures)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="torch rounds otherwise there"
)
def test_warps(kernels):
    chance, pictures = np.random.default_rng(0), []
    for number in range(100):
        pixels = chance.integers(0, 256, (*chance.integers(1, 70, 2), 3), np.uint8)
        matrix = np.eye(3)
        matrix[:2] += chance.normal(0, [0.4, 0.4, 10], (2, 3))
        warp = ops.Affine(matrix, "bilinear", (number, 0, 7))
        pictures.append(picture(pixels, [LEVELS, warp] if number % 2 else [warp]))
    assert_same(pictures)


def random_pass(chance, channels):
    luma = (0.2989, 0.587, 0.114) if channels == 3 else (1.0,)
    factor, towards = chance.uniform(0, 2), str(chance.choice(["black", "mean", "grey"]))
    sides = tuple(2 * between(chance, 0, 12) + 1 for _ in range(2))
    matrix = np.eye(3) + np.vstack([chance.normal(0, [0.3, 0.3, 9], (2, 3)), np.zeros(3)])
    choices = [
        *[ops.Blend(towards, factor, luma, True)] * 3,
        ops.Curve("solarize", chance.uniform(0, 256)),
        ops.Curve("posterize", between(chance, 0, 8)),
        ops.Equalize(),
        ops.Autocontrast(),
        ops.Sharpen(factor),
        ops.Blur(sides, chance.uniform(0.1, 4)),
        ops.Grey(luma, channels, True),
        ops.Affine(matrix, "nearest", (7,), (between(chance, 1, 50), between(chance, 1, 300))),
        *[ops.Hue(chance.uniform(-0.5, 0.5), True)] * 2 * (channels == 3),
    ]
    return choices[chance.integers(len(choices))]


def test_colour_steps_and_filters(kernels):
    chance, pictures = np.random.default_rng(0), []
    for number in range(600):
        pixels = np.asarray(photo(*chance.integers(1, 80, 2).tolist(), number))
        pixels = [pixels, pixels // 3 + 40, pixels[..., :1], pixels * 0][number % 4]
        passes = [random_pass(chance, pixels.shape[2]) for _ in range(between(chance, 1, 4))]
        pictures.append(picture(pixels, passes))
    assert_same(pictures)


def test_the_hue_of_many_colours(kernels):
    colours = np.random.default_rng(0).integers(0, 256, (500, 1000, 3), np.uint8)
    assert_same([picture(colours, [ops.Hue(shift, True)]) for shift in (-0.5, -0.03, 0, 1 / 6)])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -1e30])
@pytest.mark.parametrize("is_bilinear", [False, True])
def test_no_matrix_leads_outside_the_image(kernels, value, is_bilinear):
    out = np.empty((9, 9, 1), np.uint8)
    kernels.warp(np.ones((5, 5, 1), np.uint8), [value] * 6, is_bilinear, [7], out)
    assert (out == 7).all()


def test_other_files_go_to_the_reference():
    image, whole = photo(60, 80), encode(photo(60, 80))
    scan = whole.index(b"\xff\xda") + 200
    files = [
        encode(image.convert("CMYK")),
        whole[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + whole[2:],
        encode(image, keep_rgb=True),
        encode(image, qtables=[[300] * 64] * 2),
        encode(photo(9, 4), subsampling=2),
        whole[:scan] + b"\xff\xd9",
        whole[:scan] + b"\xff\xd3" + whole[scan:],
        whole.replace(b"\xff\xc4", b"\xff\xc8"),
    ]
    out = ops.empty_planes((9, 4, 3), np.uint8)
    for file in files:
        size = picture(file, []).size
        corner = Frame(ops.Crop(size[0] - 9, 0, 9, 4))
        assert native.kernels().render([native.task((file, 1, False, b""), corner, out)])[0] == [0]
    files += [whole, encode(image, "PNG"), whole[: scan + 100]]
    assert_same([picture(file, [ops.Resize(20, 30, "bilinear", True)]) for file in files], False)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_few_bytes_that_claim_a_huge_image_are_declined_before_allocating(progressive):
    file = encode(photo(8, 8), progressive=progressive)
    at = picture(file, []).origin.height_at
    huge = file[:at] + struct.pack(">HH", 65000, 65000) + file[at + 4 :]
    frame = Frame(
        ops.Crop(0, 0, 65000, 65000), ops.Resize(2, 2, "bilinear", True), ops.Crop(0, 0, 2, 2)
    )
    task = native.task((huge, 1, False, b""), frame, ops.empty_planes((2, 2, 3), np.uint8))
    assert native.kernels().render([task])[0] == [0]


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (0, np.zeros((7, 8, 3), np.uint8)),
        (0, np.zeros((8, 8, 4), np.uint8)),
        (0, np.zeros((8, 8, 3), np.int16)),
        (0, np.zeros((8, 16, 3), np.uint8)[:, ::2]),
        (0, (encode(photo(8, 8)), 0, False, b"")),
        (0, (encode(photo(8, 8)), 3, False, b"")),
        (0, (encode(photo(8, 8)), 1)),
        (1, (-1, 8, 4, 0, 4, 0)),
        (1, (2**31 - 1, 8, 4, 0, 4, 0)),
        (2, (0, 0, 4, 0, 4, 0)),
        (2, (0, 8, 4, 1, 4, 0)),
        (2, (0, 8, 5, 0, 5, 0)),
        (3, 0),
        (5, np.zeros((4, 4, 3), np.float32)),
        (5, np.broadcast_to(np.zeros((4, 4, 3), np.uint8), (4, 4, 3))),
        (6, ((1.0,) * 3, (0.0,) * 3)),
    ],
)
def test_sizes_that_do_not_fit_are_refused(place, value):
    axis, out = (0, 8, 4, 0, 4, 0), np.zeros((4, 4, 3), np.uint8)
    task = [np.zeros((8, 8, 3), np.uint8), axis, axis, 1, True, out, None]
    assert native.kernels().render([tuple(task)])[0] == []
    task[place] = value
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        native.kernels().render([tuple(task)])


def test_other_threads_run_meanwhile():
    out = ops.empty_planes((300, 300, 3), np.uint8)
    marks = [np.full((1, 1, 1), n, np.uint8) for n in range(3)]
    begin, end = (native.task(mark, Frame.whole((1, 1)), marks[0]) for mark in marks[1:])
    jpeg = (encode(photo(300, 300)), 1, False, b"")
    work = [native.task(jpeg, Frame.whole((300, 300)), out)] * 500
    thread = threading.Thread(target=lambda: native.kernels().render([begin, *work, end]))
    seen = set()
    thread.start()
    while thread.is_alive():
        seen.add(marks[0].item())
        time.sleep(0.001)
    assert 1 in seen


@pytest.mark.parametrize("layout", [None, "NCHW", "NHWC"])
@pytest.mark.parametrize("nested", [False, True])
def test_images_are_written_straight_into_the_batch(monkeypatch, layout, nested):
    files = [encode(photo(seed=n)) for n in range(12)]
    samples = [
        {"cams": [{"image": f}, {"image": files[0]}]} if nested else {"image": f} for f in files
    ]
    steps = [*AUGMENT, T.Normalize(0.5, 0.2)]
    options = {"transform": steps, "collate": layout and collate.Images(layout)}
    with monkeypatch.context() as patch:
        patch.setattr(image_stacking, "copy_image", None)
        ours = list(map(rows, loader(samples, 5, **options)))
    monkeypatch.setattr(native, "IS_BUILT", False)
    assert ours == list(map(rows, loader(samples, 5, **options)))


def test_a_batch_of_mixed_files_and_copied_fields(monkeypatch):
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = [{}, {"progressive": True}, {"exif": turned}, {"format": "PNG"}]
    files = [encode(photo(seed=n), **kinds[n % 4]) for n in range(12)]
    table = sources.Table({"image": [*files, b"no image"]})
    options = {"transform": [*AUGMENT, T.Rename({"image": ["a", "b"]})], "on_error": "replace"}
    batches = list(loader(table, 7, **options))
    assert not np.shares_memory(batches[0]["a"].numpy(), batches[0]["b"].numpy())
    assert torch.equal(batches[0]["a"], batches[0]["b"])
    monkeypatch.setattr(native, "IS_BUILT", False)
    assert list(map(rows, batches)) == list(map(rows, loader(table, 7, **options)))


def test_stats_name_the_back_end(photos, monkeypatch):
    for name in ("native", "reference"):
        monkeypatch.setattr(native, "IS_BUILT", name == "native")
        list(made := loader(photos, 8, transform=AUGMENT))
        assert f"{name} back end" in str(made.stats())
