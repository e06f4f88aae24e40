"""Decoding at a reduced scale, against Pillow."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from raydl import transforms as T
from tests.helpers.pixels import apply, assert_close, images, on_both_paths
from tests.helpers.support import encode, photo

KINDS = [{"subsampling": n} for n in range(3)] + [{"progressive": True}, {"restart_marker_rows": 1}]
JPEGS = [encode(photo(1201, 803, seed), **kind) for seed, kind in enumerate(KINDS)]


def tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("max_side", "factor"),
    [(2000, 1), (1201, 1), (1200, 2), (601, 2), (600, 4), (151, 8), (70, 32)],
)
def test_any_kind_of_image_is_halved_until_it_fits(max_side, factor):
    whole = Image.open(io.BytesIO(JPEGS[0])).convert("RGB")
    forms = [JPEGS[0], encode(whole, "BMP"), whole, np.array(whole)]
    for result in images([T.Decode(max_side=max_side)], forms):
        assert max(result.shape) <= max_side
        assert_close(result, tensor(whole.reduce(factor)), mean=1.5)


@given(st.sampled_from(JPEGS), st.sampled_from([2, 4, 8]), st.floats(0, 1), st.floats(0, 1))
def test_a_region_has_the_pixels_of_pillow_s_draft(file, factor, top, height):
    draft = Image.open(io.BytesIO(file))
    draft.draft("RGB", (803 // factor, 1201 // factor))
    top = int(top * (draft.height - 1))
    height = max(int(height * (draft.height - top)), 1)
    (ours,) = images([T.Decode(max_side=draft.height), T.Crop(top, 3, height, 40)], [file])
    assert ours.equal(tensor(draft)[:, top : top + height, 3:43])


@pytest.mark.parametrize("mode", ["RGB", "BGR", "RGBA", "L"])
@pytest.mark.parametrize("size", [(3, 900), (900, 1), (65, 67)])
def test_slivers_and_modes(mode, size):
    for format in ("JPEG", "PNG"):
        (result,) = images([T.Decode(mode=mode, max_side=20)], [encode(photo(*size), format)])
        factor = 64 if 900 in size else 4
        assert result.shape == (len(mode), *(-(-side // factor) for side in size))


@on_both_paths
@pytest.mark.parametrize("orientation", [1, 6])
def test_boxes_masks_and_cameras_follow(path, orientation):
    pixels, exif = np.zeros((803, 1201, 3), np.uint8), Image.Exif()
    pixels[200:480, 640:1000], exif[0x0112] = 255, orientation
    sample = {
        "image": encode(Image.fromarray(pixels), exif=exif),
        "boxes": [[640, 200, 1000, 480]],
        "mask": pixels[..., 0],
        "K": [[1, 0, 820], [0, 1, 340], [0, 0, 1]],  # It looks at the middle of the box.
    }
    decode = T.Decode(max_side=320, boxes="boxes", masks="mask", intrinsics="K")
    (result,) = apply([decode, T.RandomHorizontalFlip(1), T.Resize(150)], [sample], path)
    (box,) = result["boxes"]
    for bright in (result["image"][0] > 127, result["mask"] > 127):
        y, x = bright.nonzero().T
        np.testing.assert_allclose([x.min(), y.min(), x.max() + 1, y.max() + 1], box, atol=1.3)
    np.testing.assert_allclose(result["K"][:2, 2], (box[:2] + box[2:]) / 2, atol=1e-3)
