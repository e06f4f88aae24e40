"""Each mask has its own fill, whichever step or library adds the pixels."""

import math

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import loader

SAMPLE = {
    "image": np.full((20, 24, 3), 9, np.uint8),
    "segments": np.full((20, 24), 3, np.uint8),
    "depth": np.full((20, 24), 2.5, np.float32),
    "inside": np.ones((20, 24), bool),
}
MASKS = ["segments", "depth", "inside"]


def albumentations():
    library = pytest.importorskip("albumentations")
    return T.Albumentations(library.PadIfNeeded(30, 30, fill_mask=255))


STEPS = {
    "Pad": lambda: [T.Pad(3), T.RandomHorizontalFlip(1), T.Pad(1), T.Resize((40, 40))],
    "RandomCrop": lambda: [T.RandomCrop(26, pad_if_needed=True)],
    "RandomRotation": lambda: [T.RandomRotation((30, 40), interpolation="bilinear")],
    "RandomZoomOut": lambda: [T.RandomZoomOut(side_range=(2, 3), p=1), T.Resize((40, 40))],
    "Mosaic": lambda: [T.Mosaic(64)],
    "Albumentations": lambda: [albumentations()],
}


def first(steps):
    return next(iter(loader([SAMPLE] * 4, 4, transform=steps)))


@pytest.mark.parametrize("fill", [0, math.nan, math.inf])
@pytest.mark.parametrize("name", STEPS)
def test_each_mask_gets_its_own(name, fill):
    decode = T.Decode(masks=MASKS, mask_fill={"segments": 255, "depth": fill})
    batch = first([decode, *STEPS[name]()])
    inside = batch["inside"]
    assert inside.any() and not inside.all()
    assert torch.equal(batch["segments"], torch.where(inside, 3, 255).byte())
    np.testing.assert_array_equal(batch["depth"], torch.where(inside, 2.5, fill))


def test_depth_gets_the_fill_of_a_class_mask_only_by_name():
    with pytest.raises(ArgumentError, match="also pad 'depth'.*'depth': 0"):
        T.Decode(masks=["segments", "depth"], mask_fill=255)
    decode = T.Decode(masks=["segments", "depth"], mask_fill={"segments": 255, "depth": 255})
    assert first([decode, T.Pad(1)])["depth"][0, 0, 0] == 255


def test_fills_that_do_not_fit_are_refused_at_once():
    with pytest.raises(ArgumentError, match="names 'dept', but masks= has 'depth'"):
        T.Decode(masks="depth", mask_fill={"dept": 0})
    with pytest.raises(ArgumentError, match="mask_fill=nan does not fit masks of uint8"):
        loader([SAMPLE], 1, transform=T.Decode(masks="segments", mask_fill={"segments": math.nan}))


@pytest.mark.parametrize("field", [None, "image"])
def test_torchvision_has_one_fill_for_all(field):
    def padded(masks, mask_fill, fill):
        pad = v2.Pad(1, fill={tv_tensors.Mask: fill, "others": 0})
        return first([T.Decode(masks=masks, mask_fill=mask_fill), T.Map(pad, field)])

    assert padded("depth", math.nan, math.nan)["depth"][0, 0, 0].isnan()
    with pytest.raises(ArgumentError, match="one fill for all masks"):
        padded(["segments", "depth"], {"segments": 255}, 255)
    with pytest.raises(ArgumentError, match="would fill masks with 255, but mask_fill is 0"):
        padded("depth", {"depth": 0}, 255)
    decode = T.Decode(masks=MASKS, mask_fill={"segments": 255})
    assert first([decode, T.Map(v2.RandomCrop(8), field)])["depth"].shape == (4, 8, 8)
