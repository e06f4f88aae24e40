"""The compiled conversion to RGB gives FFmpeg's bytes, or is not used."""

import platform

import av
import numpy as np
import pytest

from raydl import _native, sources
from raydl import transforms as T
from raydl.media import rgb
from tests.helpers.support import loader
from tests.media.files import H264, copied, first_batch, make

KINDS = {
    "plain": ("96x64", ""),
    "wide": ("1080x16", "-colorspace bt709"),
    "uneven": ("102x66", ""),
    "full": ("96x64", "-color_range pc -colorspace bt709"),
    "2020": ("96x64", "-colorspace bt2020nc"),
    "corner": ("96x64", "-chroma_sample_location topleft"),
    "interlaced": ("96x64", "-flags +ilme+ildct"),
}


def by_pyav(path):
    with av.open(path) as container:
        frames = [
            frame.to_ndarray(format="rgb24", src_color_range=frame.color_range)
            for frame in container.decode(video=0)
        ]
    return np.stack(frames).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_clips_and_frames_have_ffmpegs_bytes(tmp_path, kind):
    size, options = KINDS[kind]
    path = make(tmp_path / "a.mp4", f"{H264} {options}", 4, size)
    expected = by_pyav(path)
    clip = first_batch([{"video": path.read_bytes()}], T.DecodeVideo(frames=4))["video"][0]
    assert np.array_equal(clip, expected)
    assert np.array_equal(first_batch(sources.Frames(path))["image"], expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg rounds otherwise there")
@pytest.mark.parametrize("colorspace", [1, 2, 5, 6])
@pytest.mark.parametrize("color_range", [0, 1, 2])
def test_the_usual_kinds_of_frame_use_the_kernel(colorspace, color_range):
    assert rgb._exact_matrix(rgb._Kind("yuv420p", 36, 640, colorspace, color_range))


def test_the_portable_kernel_agrees_and_sizes_are_checked():
    chance = np.random.default_rng(0)
    luma = chance.integers(0, 256, (6, 1030, 1), np.uint8)
    u, v = chance.integers(0, 256, (2, 3, 515, 1), np.uint8)
    matrix = rgb._matrix(rgb._Kind("yuv420p", 6, 1030, 1, 1))
    quick, portable = np.zeros((2, 3, 6, 1030), np.uint8).transpose(0, 2, 3, 1)
    _native.Kernels().from_yuv(luma, u, v, matrix, quick)
    _native.Kernels("portable").from_yuv(luma, u, v, matrix, portable)
    assert quick.any() and np.array_equal(quick, portable)
    for planes in ((luma[1:], u, v), (luma, u[1:], v), (luma, u, v[:, 1:])):
        with pytest.raises(ValueError, match="another size"):
            _native.Kernels().from_yuv(*planes, matrix, quick)


def test_a_batch_may_hold_turned_frames_repeats_and_other_sizes(tmp_path):
    plain = make(tmp_path / "a.mp4", count=4)
    copied(plain, "b.mp4", before="-display_rotation 180")
    small = make(tmp_path / "c.mp4", count=4, size="32x32")
    expected = [*by_pyav(plain), *by_pyav(plain)[:, :, ::-1, ::-1], *by_pyav(small)]
    frames = sources.Frames(tmp_path)
    for order in ([5, 1, 1, 0], [9, 1, 6, 9]):
        (samples,) = loader(frames, 4, sampler=order, collate=list)
        for sample, index in zip(samples, order, strict=True):
            assert np.array_equal(sample["image"], expected[index])
            assert (sample["video"], sample["frame"]) == divmod(index, 4)
    assert type(frames[1]["frame"]) is int
