"""An index into a JPEG's coded data saves work and changes no pixel."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from raydl.core.failure import Failure
from raydl.imaging import native, ops
from raydl.imaging.backends.native import NativeBackend
from raydl.imaging.fusion import Frame
from raydl.imaging.jpeg import indexes
from tests.helpers.jpegs import picture, random_window
from tests.helpers.support import encode

SIZE = (150, 420)
NOISE = Image.fromarray(np.random.default_rng(0).integers(90, 170, (*SIZE, 3), np.uint8))
KINDS = [
    {"subsampling": 0},
    {"subsampling": 1, "restart_marker_blocks": 7},
    {"subsampling": 2},
    {"subsampling": 2, "restart_marker_rows": 1},
    {"subsampling": 2, "progressive": True},
    {"subsampling": 0, "progressive": True, "restart_marker_blocks": 5},
]
MIDDLE = ops.Crop(64, 200, 16, 16)


@pytest.fixture(autouse=True)
def no_indexes(monkeypatch):
    monkeypatch.setattr(indexes, "of_process", indexes.Indexes())


def decoded(file, window, index):
    out = ops.empty_planes((window.height, window.width, 3), np.uint8)
    task = native.task((file, 1, False, index), Frame(window), out)
    declined, _, _ = native.kernels().render([task])
    return None if declined else out


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_any_window_has_pillow_s_pixels_with_the_index_and_without(kind):
    file = encode(NOISE, quality=75, **kind)
    whole = np.asarray(Image.open(io.BytesIO(file)))
    NativeBackend().render([picture(file, [MIDDLE])])
    index = indexes.of_process.get(indexes.key_of(file))
    assert index
    assert index == native.kernels().make_index(file)

    chance = np.random.default_rng(0)
    for _ in range(40):
        window = random_window(chance, SIZE)
        assert np.array_equal(decoded(file, window, index), window.cut(whole))
        assert np.array_equal(decoded(file, window, b""), window.cut(whole))


def test_with_an_index_the_data_above_and_below_is_not_read():
    file = encode(NOISE, quality=75)
    index = native.kernels().make_index(file)
    damaged = bytearray(file)
    for near in (2000, len(file) - 2000):
        at = next(n for n in range(near, len(file)) if 0xFF not in file[n - 1 : n + 40])
        damaged[at : at + 40] = b"\xff\0" * 40  # As many bytes once unstuffed, and no valid code.
    assert decoded(bytes(damaged), MIDDLE, b"") is None
    assert np.array_equal(decoded(bytes(damaged), MIDDLE, index), decoded(file, MIDDLE, b""))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_file_that_has_been_damaged_since_is_found_every_time(progressive):
    file = encode(NOISE, progressive=progressive)
    backend = NativeBackend()
    for data in (file, file[:-3000] + file[-1000:], file):
        for _ in range(2):
            (result,) = backend.render([picture(data, [ops.Crop(0, 0, 8, 8)])])
            assert isinstance(result, Failure) == (data is not file)


def test_the_memory_is_bounded_and_the_first_files_stay():
    held = indexes.Indexes(most_bytes=200_000)
    tracemalloc.start()
    for number in range(5000):
        held.add(indexes.key_of(b"%d" % number), bytes(300))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 150_000 < used <= 200_000
    assert held.get(indexes.key_of(b"0"))
    assert not held.get(indexes.key_of(b"4999"))
