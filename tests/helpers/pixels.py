"""Runs transforms on single samples, by either back end."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from raydl.core.columns import Columns
from raydl.core.failure import Failure
from raydl.imaging.backends.gpu import GpuBackend
from raydl.imaging.backends.kernels import torch_has_lanczos
from raydl.imaging.lazy_image import for_user
from raydl.imaging.renderer import cpu_backend
from raydl.transforms.internal.chain import Chain
from tests.helpers.support import GPU

on_both_paths = pytest.mark.parametrize("path", ["cpu", "graph", pytest.param("gpu", marks=GPU)])
NEEDS_LANCZOS = pytest.mark.skipif(not torch_has_lanczos(), reason="torch has no Lanczos filter.")


def apply(steps, samples, path="cpu"):
    """Each sample's key is its number."""
    renderer = (
        cpu_backend() if path == "cpu" else GpuBackend("cuda:0" if path == "gpu" else "cpu", 1)
    )
    columns, keys = Columns.of_rows(list(samples)), np.arange(len(samples))
    results = Chain(steps).run(columns, keys, renderer.render).rows()
    for result in results:
        if isinstance(result, Failure):
            raise result.error
    return [for_user(result) for result in results]


def images(steps, files, path="cpu"):
    return [sample["image"] for sample in apply(steps, [{"image": f} for f in files], path)]


def recorded(steps, file, key):
    """The operations that the steps chose for a sample, with their random parameters."""
    return Chain(steps).record([{"image": file}], [key], None)[0]["image"].recorded


def as_pillow_shows(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return torch.from_numpy(np.array(image.convert("RGBA").convert("RGB"))).permute(2, 0, 1)


def assert_close(ours, theirs, mean=0.0, most=None):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    difference = (ours.double() - theirs.double()).abs()
    assert difference.mean() <= mean
    assert most is None or difference.max() <= most
