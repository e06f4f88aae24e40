"""A JPEG that has lost bytes is bad on every back end and under every crop. Untidy ones load."""

import gc
import io
import re
import weakref

import numpy as np
import pytest
from PIL import Image, ImageFile

import raydl
from raydl import _native, sources
from raydl import transforms as T
from raydl.core.failure import Failure, attempt
from raydl.errors import BadImage
from raydl.imaging import encoded, native, ops
from raydl.imaging.backends.gpu import GpuBackend
from raydl.imaging.backends.native import NativeBackend
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.jpeg import damage
from tests.helpers.jpegs import between, picture, random_jpeg
from tests.helpers.support import encode, loader, photo, real_data

SIZE = (200, 264)
NOISE = np.random.default_rng(0).integers(-40, 40, (*SIZE, 3))
GRAINY = Image.fromarray((np.asarray(photo(*SIZE)) + NOISE).clip(0, 255).astype(np.uint8))
SOUND = {
    "4:2:0": encode(GRAINY, quality=95, subsampling=2),
    "4:4:4, optimized": encode(GRAINY, quality=90, subsampling=0, optimize=True),
    "grey": encode(GRAINY.convert("L"), quality=95),
    "short restarts": encode(GRAINY, quality=95, restart_marker_blocks=2),
    "long restarts": encode(GRAINY, quality=95, restart_marker_rows=7),
    "progressive": encode(GRAINY, quality=95, progressive=True),
    "progressive restarts": encode(GRAINY, quality=95, progressive=True, restart_marker_blocks=9),
    "RGB": encode(GRAINY, quality=90, keep_rgb=True),
    "CMYK": encode(GRAINY.convert("CMYK"), quality=90),
    "rare subsampling": encode(GRAINY.convert("CMYK"), quality=90, subsampling=2),
}
CROPS = [ops.Crop(0, 0, 8, 8), ops.Crop(192, 256, 8, 8), ops.Crop(0, 0, *SIZE)]


def cut(data, at=None, length=4096):
    at = (len(data) - length) // 2 if at is None else at
    return data[:at] + data[at + length :]


def before(marker, junk):
    def insert(data):
        at = data.rindex(marker)
        return data[:at] + junk + data[at:]

    return insert


def with_zeros_for_the_spectrum(data):
    if b"\xff\xc2" in data:
        return data
    at = data.index(b"\xff\xda") + 2
    stop = at + int.from_bytes(data[at : at + 2], "big")
    return data[: stop - 3] + bytes(3) + data[stop:]


UNTIDY = {
    "bytes between segments": before(b"\xff\xdb", b"junk"),
    "bytes before the end": before(b"\xff\xd9", b"some stray bytes" * 3),
    "zeros before the end": before(b"\xff\xd9", bytes(300)),
    "fill before the end": before(b"\xff\xd9", b"\xff" * 3),
    "bytes after the end": lambda data: data + cut(data),
    "a later JFIF": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "no spectrum": with_zeros_for_the_spectrum,
}


@pytest.fixture(scope="module")
def backends():
    return {
        "native": NativeBackend(),
        "DALI": ReferenceBackend(),
        "Pillow": ReferenceBackend(use_dali=False),
        "gpu": GpuBackend("cpu", 1),
    }


@pytest.fixture(params=["native", "portable", "DALI", "Pillow", "gpu"])
def backend(request, backends, monkeypatch):
    if request.param == "portable":
        portable = _native.Kernels("portable")
        monkeypatch.setattr(native, "kernels", lambda: portable)
        return backends["native"]
    if request.param == "DALI":  # As it is installed without a compiler.
        monkeypatch.setattr(native, "IS_BUILT", False)
    return backends[request.param]


def is_bad(data):
    return isinstance(attempt(damage.require_intact, data), Failure)


def test_a_cut_is_found_under_every_crop_and_spares_its_neighbours(backend):
    for kind, data in SOUND.items():
        files = [picture(cut(data), [crop]) for crop in CROPS]
        *damaged, sound = backend.render([*files, picture(data, CROPS[:1])])
        assert not isinstance(sound, Failure), kind
        for result in damaged:
            assert isinstance(result, Failure), kind
            assert isinstance(result.error, BadImage), kind


@pytest.mark.parametrize("kind", SOUND)
def test_a_cut_is_found_wherever_it_lies(kind):
    data = SOUND[kind]
    for at in range(data.index(b"\xff\xda") + 20, len(data) - 4100, 997):
        assert is_bad(cut(data, at)), at


@pytest.mark.parametrize("habit", UNTIDY)
def test_untidy_files_load_with_the_same_pixels(backend, habit):
    for kind, data in SOUND.items():
        files = [picture(each, CROPS[1:2]) for each in (data, UNTIDY[habit](data))]
        tidy, untidy = backend.render(files)
        assert not isinstance(untidy, Failure), kind
        # A file that DALI does not take is decoded by Pillow, whose CMYK rounds otherwise.
        assert np.abs(tidy.array.astype(int) - untidy.array).max() <= 1, kind


@pytest.mark.parametrize("habit", UNTIDY)
def test_a_harmless_complaint_hides_no_cut(habit):
    for kind, data in SOUND.items():
        assert is_bad(UNTIDY[habit](cut(data))), kind


@pytest.mark.parametrize("kind", ["short restarts", "long restarts", "progressive restarts"])
def test_padded_restart_intervals_load(kind, monkeypatch):
    monkeypatch.setattr(native, "IS_BUILT", False)
    assert not is_bad(re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(600), SOUND[kind]))


@pytest.mark.parametrize("kind", SOUND)
def test_zeros_may_follow_the_data_but_not_replace_its_end(kind):
    data, zeros = SOUND[kind], bytes(200_000)
    assert not is_bad(data + zeros)
    assert not is_bad(before(b"\xff\xd9", zeros)(data))
    assert is_bad(data[:-4096] + zeros)


def test_a_hole_of_zeros_is_found_but_a_plain_background_is_none(backend):
    for kind in ("4:2:0", "4:4:4, optimized", "grey", "short restarts", "progressive"):
        data = bytearray(SOUND[kind])
        data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
        (result,) = backend.render([picture(bytes(data), CROPS[:1])])
        assert isinstance(result, Failure), kind

    on_white = Image.new("RGB", (800, 800), "white")
    on_white.paste(GRAINY, (0, 600))
    plain = encode(on_white, optimize=True)
    assert bytes(512) in plain
    for junk in (b"", b"a few stray bytes"):
        (result,) = backend.render([picture(before(b"\xff\xd9", junk)(plain), CROPS[:1])])
        assert not isinstance(result, Failure)


def test_the_native_kernels_change_no_verdict(monkeypatch):
    chance, files = np.random.default_rng(0), []
    for _ in range(500):
        data = random_jpeg(chance)
        at = between(chance, data.index(b"\xff\xda") + 10, len(data) - 2)
        inserted = chance.bytes(between(chance, 0, 3))
        files.append(data[:at] + inserted + data[at + between(chance, 0, 3) :])
    verdicts = list(map(is_bad, files))
    monkeypatch.setattr(native, "IS_BUILT", False)
    assert list(map(is_bad, files)) == verdicts
    assert 50 < sum(verdicts) < 450


@pytest.mark.parametrize("kind", ["4:2:0", "progressive"])
@pytest.mark.parametrize(
    "options", [{"max_side": 70}, {"mode": "L"}, {"mode": "RGBA"}, {"dtype": "uint16"}], ids=str
)
def test_every_way_to_decode_finds_a_cut(tmp_path, kind, options):
    (tmp_path / "a.jpg").write_bytes(SOUND[kind])
    (tmp_path / "b.jpg").write_bytes(cut(SOUND[kind]))
    steps = [T.Decode(**options), T.Crop(0, 0, 4, 4)]
    with pytest.raises(raydl.SampleError, match="b.jpg.*the JPEG image is damaged"):
        list(loader(sources.ImageFolder(tmp_path), 2, transform=steps))


@pytest.mark.parametrize(
    "data", [cut(SOUND["4:2:0"]), cut(encode(GRAINY, "PNG"))], ids=["JPEG", "PNG"]
)
def test_a_bad_image_does_not_keep_its_batch_alive(data):
    gc.disable()
    try:
        pixels = np.zeros((4, 4, 3), np.uint8)
        neighbour = weakref.ref(pixels)
        bad, good = NativeBackend().render([picture(data, []), picture(pixels, [])])
        del pixels, good
        assert neighbour() is None
        assert isinstance(bad.error, BadImage)
    finally:
        gc.enable()


def test_a_mask_with_a_cut_is_bad():
    with pytest.raises(BadImage, match="premature end of data segment"):
        encoded.mask_pixels(cut(SOUND["grey"]))


def test_pillows_switch_for_truncated_files_changes_nothing(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for kind, data in SOUND.items():
        assert is_bad(data[: len(data) // 2]), kind


@pytest.mark.parametrize("mode", ["RGB", "BGR"])
@pytest.mark.parametrize("shrink", [1, 2, 4, 8, 16])
def test_files_that_are_decoded_whole_have_pillows_pixels(mode, shrink):
    chance = np.random.default_rng(shrink)
    for number in range(30):
        image = photo(between(chance, 1, 20 + 5 * number), between(chance, 1, 20 + 5 * number))
        image = image.convert("L") if number % 5 == 0 else image
        data = encode(image, progressive=number % 2 == 0, subsampling=number % 3)
        size = ops.Shrink((), shrink).output_size((image.height, image.width))
        file = encoded.read_header(data)._replace(size=size, shrink=shrink)
        ours = encoded.decode_with_pillow(file, mode, ops.Crop(0, 0, *size))
        pillows = encoded.decode_with_pillow(
            file._replace(height_at=0), mode, ops.Crop(0, 0, *size)
        )
        assert np.array_equal(ours, pillows), image.size
        if shrink == 1 and mode == "RGB":
            assert np.array_equal(ours, Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_other_formats_with_a_cut_are_bad(format):
    with pytest.raises(BadImage):
        file = encoded.read_header(cut(encode(GRAINY, format)))
        encoded.decode_with_pillow(file, "RGB", CROPS[0])


def test_real_photos(monkeypatch):
    monkeypatch.setattr(native, "IS_BUILT", False)
    for path in real_data("flowers").glob("*/*.jpg"):
        assert not is_bad(path.read_bytes()), path
        assert is_bad(cut(path.read_bytes())), path
