"""Pixels and their orientation agree with Pillow, or the file is refused."""

import os

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import raydl
from raydl import transforms as T
from tests.helpers.pixels import apply, as_pillow_shows, assert_close, images
from tests.helpers.support import encode, photo

both_paths = pytest.mark.parametrize("path", ["cpu", "graph"])
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="{}"/></x:xmpmeta>'


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def in_text(key, text):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text)
    return {"pnginfo": info}


PLACES = {
    "JPEG": lambda n: {"exif": exif(n)},
    "JPEG with the prefix twice": lambda n: {"exif": b"Exif\0\0" + exif(n)},
    "JPEG with XMP": lambda n: {"xmp": XMP.format(n).encode()},
    "PNG": lambda n: {"exif": exif(n)},
    "PNG with XMP": lambda n: in_text("XML:com.adobe.xmp", XMP.format(n)),
    "PNG with a raw profile": lambda n: in_text(
        "Raw profile type exif", f"\nexif\n1\n{exif(n).hex()}"
    ),
    "WEBP": lambda n: {"exif": exif(n), "lossless": True},
    "TIFF": lambda n: {"exif": exif(n)},
    "TIFF compressed": lambda n: {"exif": exif(n), "compression": "tiff_lzw"},
}


@both_paths
@pytest.mark.parametrize("place", PLACES)
def test_orientation_wherever_it_is_kept(place, path):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[8:16, :24] = 255
    picture, format = Image.fromarray(pixels), place.split()[0]
    files = [encode(picture, format, **PLACES[place](n)) for n in range(1, 9)]
    samples = [{"image": file, "boxes": [[0, 8, 24, 16]]} for file in files]
    for file, sample in zip(files, apply([T.Decode(boxes="boxes")], samples, path), strict=True):
        assert_close(sample["image"], as_pillow_shows(file), mean=0.5)
        ys, xs = np.nonzero(sample["image"][0].numpy() > 128)
        assert sample["boxes"].tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]
    assert as_pillow_shows(files[5]).shape == (3, 48, 32)
    for stored in images([T.Decode(exif=False)], files, path):
        assert_close(stored, as_pillow_shows(files[0]), mean=0.5)


@both_paths
@pytest.mark.parametrize("pixels", [np.full((4, 4), 0.5, "f4"), np.full((4, 4), 100, "i4")])
def test_pixels_without_a_known_range_are_refused(pixels, path):
    with pytest.raises((raydl.RaydlError, ValueError), match="float|32"):
        images([T.Decode()], [encode(Image.fromarray(pixels), "TIFF")], path)


@both_paths
def test_a_large_colour_profile(path):
    (image,) = images(
        [T.Decode()], [encode(photo(), "PNG", icc_profile=os.urandom(1_500_000))], path
    )
    assert_close(image, as_pillow_shows(encode(photo(), "PNG")))


def test_a_mask_as_hugging_face_stores_it():
    mask = np.arange(48 * 64, dtype=np.uint8).reshape(48, 64) % 5
    stored = {"bytes": encode(Image.fromarray(mask), "PNG"), "path": "mask.png"}
    (sample,) = apply([T.Decode(masks="mask")], [{"image": encode(photo()), "mask": stored}])
    assert sample["mask"].squeeze().tolist() == mask.tolist()
