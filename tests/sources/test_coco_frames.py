"""Labels lie on their object, however the photo was turned or resized around its labelling."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import raydl
from raydl import collate, sources
from raydl import transforms as T
from tests.helpers.support import loader

BOUND = {"boxes": "boxes", "masks": "masks", "keypoints": "keypoints", "flip_pairs": [(0, 1)]}
LISTS = dict.fromkeys(["image", "boxes", "labels", "masks", "keypoints"], collate.List())


def box_around(pixels):
    rows, columns = np.nonzero(pixels)
    return [int(each) for each in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def export(folder, orientation=1, upright=False, size=(40, 64), resized=None, **changes):
    """Writes a white object on black, labelled as a tool sees it through Pillow."""
    image = Image.new("L", size)
    image.paste(255, (8, 4, 24, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(folder / "a.jpg", exif=exif, quality=100)
    seen = Image.open(folder / "a.jpg")
    seen = ImageOps.exif_transpose(seen) if upright else seen
    left, top, right, bottom = box_around(np.asarray(seen) > 127)
    if resized:
        image.resize(resized).save(folder / "a.jpg", exif=exif, quality=100)
    label = {
        "image_id": 1,
        "category_id": 1,
        "bbox": [left, top, right - left, bottom - top],
        "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
        "keypoints": [(left + right) / 2, (top + bottom) / 2, 2, 0, 0, 0],
    }
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": seen.width, "height": seen.height}],
        "annotations": [label] * changes.pop("objects", 1),
        "categories": [{"id": 1, "name": "white"}],
    }
    document["images"][0].update(changes)
    (folder / "a.json").write_text(json.dumps(document))


def coco(folder, **options):
    return sources.Coco(folder, folder / "a.json", masks=True, keypoints=True, **options)


def decoded(source, before=(), **options):
    steps = [*before, T.Decode(**BOUND, **options)]
    (batch,) = loader(source, 1, transform=steps, collate=LISTS)
    return {name: batch[name][0].numpy() for name in LISTS}


def assert_on_the_object(sample):
    white = sample["image"][0] > 127
    box = box_around(white)
    assert np.allclose(sample["boxes"], [box], atol=0.01)
    assert np.array_equal(sample["masks"], [white])
    (point,) = sample["keypoints"][sample["keypoints"][..., 2] == 2]
    assert np.allclose(point[:2], np.reshape(box, (2, 2)).mean(axis=0), atol=0.01)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("resized", [None, (20, 32), (80, 128)])
def test_the_stated_size_tells_the_frame(tmp_path, orientation, upright, resized):
    export(tmp_path, orientation, upright, resized=resized)
    for options in ({}, {"exif": False}, {"max_side": 32}, {"exif": False, "max_side": 32}):
        assert_on_the_object(decoded(coco(tmp_path), **options))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("labelled_on", ["stored", "upright"])
def test_a_size_that_fits_both_frames_needs_the_argument(tmp_path, orientation, labelled_on):
    export(tmp_path, orientation, labelled_on == "upright", size=(48, 48))
    with pytest.raises(raydl.SampleError, match=f"a.jpg.*orientation {orientation}.*labelled_on="):
        coco(tmp_path)[0]
    for options in ({}, {"exif": False}, {"max_side": 24}):
        sample = decoded(coco(tmp_path, labelled_on=labelled_on), **options)
        assert_on_the_object(sample)
        if labelled_on == "upright" and "exif" not in options:  # Left and right have not swapped.
            assert sample["keypoints"][0, :, 2].tolist() == [2, 0]


def test_the_frame_survives_a_function_and_the_cache(tmp_path):
    export(tmp_path, 6, upright=True)
    assert coco(tmp_path)[0]["image"] == (tmp_path / "a.jpg").read_bytes()
    for batched in (False, True):
        assert_on_the_object(decoded(coco(tmp_path), [T.Map(lambda row: row, batched=batched)]))
    options = {"transform": [T.Decode(**BOUND)], "collate": LISTS}
    cache = raydl.Readers(per_shard=0, cache="1MB")
    with loader(coco(tmp_path), 1, readers=cache, **options) as cached:
        for (batch,) in (cached, cached):
            assert_on_the_object({name: batch[name][0].numpy() for name in LISTS})


def test_a_photo_whose_new_size_was_rounded_is_scaled_too(tmp_path):
    export(tmp_path, size=(333, 500), resized=(170, 256))
    sample = coco(tmp_path)[0]
    assert sample["masks"].shape == (1, 256, 170)
    assert np.allclose(sample["boxes"], np.array([[8, 4, 24, 16]]) * 0.511, atol=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 64, "height": 40}, "64 wide and 40 high, but the photo is 40 wide and 64 high"),
        ({"resized": (32, 32)}, "40 wide and 64 high, but the photo is 32 wide and 32 high"),
        ({"width": 5, "height": 8}, "boxes do not fit the size .* 5 wide and 8 high"),
    ],
)
def test_a_size_that_fits_no_frame_is_a_bad_sample(tmp_path, changes, message):
    export(tmp_path, **changes)
    with pytest.raises(raydl.SampleError, match=f"a.jpg.*{message}"):
        decoded(coco(tmp_path))


@pytest.mark.parametrize("changes", [{"orientation": 3}, {"orientation": 6, "width": 7}])
def test_a_photo_without_objects_needs_no_frame(tmp_path, changes):
    export(tmp_path, objects=0, **changes)
    sample = decoded(coco(tmp_path))
    assert sample["masks"].shape == (0, *sample["image"].shape[1:])


def test_masks_are_not_blown_up_to_what_a_header_claims(tmp_path):
    export(tmp_path)
    data = (tmp_path / "a.jpg").read_bytes()
    at = data.index(b"\xff\xc0") + 5
    size = (64000).to_bytes(2, "big") + (40000).to_bytes(2, "big")
    (tmp_path / "a.jpg").write_bytes(data[:at] + size + data[at + 4 :])
    with pytest.raises(raydl.SampleError, match="too large to scale masks"):
        coco(tmp_path)[0]


def test_a_format_that_raydl_does_not_know_is_passed_on(tmp_path):
    export(tmp_path)
    (tmp_path / "a.jpg").write_bytes(b"for a decoder of the user's")
    assert coco(tmp_path)[0]["masks"].shape == (1, 64, 40)
