"""A machine without DALI gives the batches of one that has it."""

import contextlib
import sys

import cv2
import numpy as np
import pytest

from raydl import transforms as T
from raydl.errors import GpuError, MissingExtraError
from raydl.imaging import native, without_dali
from raydl.runtime.gpu import Gpu
from tests.helpers.jpegs import random_jpeg
from tests.helpers.support import encode, loader, photo
from tests.transforms.test_decode import ORDINARY

DEEP = np.random.default_rng(0).integers(0, 65536, (30, 40, 4)).astype(np.uint16)
FILES = {
    **ORDINARY,
    **{f"random {n}": random_jpeg(np.random.default_rng(n)) for n in range(20)},
    "stored as RGB": encode(photo(), keep_rgb=True),
    "16-bit colour": cv2.imencode(".png", DEEP[..., :3])[1].tobytes(),
    "16-bit alpha": cv2.imencode(".png", DEEP)[1].tobytes(),
    "16-bit grey TIFF": cv2.imencode(".tiff", DEEP[..., 0])[1].tobytes(),
}


@contextlib.contextmanager
def no_dali():
    """Python takes `None` in `sys.modules` for a module that cannot be imported."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("nvidia", "nvidia.dali", "raydl.imaging.backends.dali"):
            patch.setitem(sys.modules, name, None)
        patch.delattr("raydl.imaging.backends.dali", raising=False)
        without_dali.is_missing.cache_clear()
        yield
    without_dali.is_missing.cache_clear()


def decoded(files, decode, **options):
    rows = [{"image": file} for file in files]
    steps = [decode, T.RandomResizedCrop(24)]
    (batch,) = loader(rows, len(rows), transform=steps, **options)
    return batch["image"].numpy()


def differing(names, decode):
    files = [FILES[name] for name in names]
    expected = decoded(files, decode)
    with no_dali():
        got = decoded(files, decode)
    return [
        name
        for name, *pair in zip(names, got, expected, strict=True)
        if np.any(np.not_equal(*pair))
    ]


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("mode", ["RGB", "BGR", "L"])
def test_the_pixels_are_the_same(monkeypatch, mode, has_kernels):
    monkeypatch.setattr(native, "IS_BUILT", has_kernels and native.IS_BUILT)
    assert differing(list(FILES), T.Decode(mode=mode)) == []


@pytest.mark.parametrize("mode", ["RGB", "BGR"])
def test_sixteen_bits_are_the_same(mode):
    refused = ("TIFF", "AVIF", "PPM", "turned TIFF", "turned AVIF")
    names = [name for name in FILES if name not in refused]
    assert differing(names, T.Decode(mode=mode, dtype="uint16")) == []


def test_sixteen_bits_of_grey_are_the_same():
    names = ["grey", "bilevel", "16 bits", "16-bit grey TIFF"]
    assert differing(names, T.Decode(mode="L", dtype="uint16")) == []


def test_what_only_dali_can_decode_is_an_error_and_no_bad_sample():
    tiff = cv2.imencode(".tiff", DEEP[..., :3])[1].tobytes()
    with no_dali(), pytest.raises(MissingExtraError, match="needs DALI for a TIFF"):
        decoded([FILES["plain"], tiff], T.Decode(dtype="uint16"), on_error="replace")


def test_gpu_readers_ask_for_it():
    with no_dali(), pytest.raises(GpuError, match="need DALI"):
        Gpu("cuda:0").backend(1)
