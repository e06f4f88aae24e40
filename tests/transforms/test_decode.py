import numpy as np
import pytest
from PIL import Image

import raydl
from raydl import sources
from raydl import transforms as T
from tests.helpers.pixels import as_pillow_shows, assert_close, images, on_both_paths
from tests.helpers.support import encode, loader, photo, real_data

JPEG = encode(photo())


def turned(orientation, format="JPEG", endian="<"):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = endian, orientation
    return encode(photo(), format, exif=exif)


ORDINARY = {
    "plain": JPEG,
    "trailing bytes": JPEG + b"\0junk" * 9,
    "fill bytes": JPEG[:2] + b"\xff\xff" + JPEG[2:],
    "progressive": encode(photo(), progressive=True),
    "no subsampling": encode(photo(), subsampling=0),
    "grey": encode(photo().convert("L")),
    "cmyk": encode(photo().convert("CMYK")),
    "thin": encode(photo(1, 300)),
    "one pixel": encode(photo(1, 1), "PNG"),
    "alpha": encode(photo().convert("RGBA"), "PNG"),
    "palette": encode(photo().convert("P"), "PNG", transparency=bytes(range(200))),
    "bilevel": encode(photo().convert("1"), "PNG"),
    "16 bits": encode(Image.fromarray(np.asarray(photo())[..., 0] * np.uint16(251)), "PNG"),
    **{name: encode(photo(), name) for name in ("GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")},
    **{f"exif {n}": turned(n, endian="<>"[n % 2]) for n in range(10)},
    **{f"turned {name}": turned(6, name) for name in ("PNG", "WEBP", "TIFF", "AVIF")},
}
DAMAGED = {
    "empty": b"",
    "page": b"<html>404 Not Found</html>",
    "cut in the header": JPEG[:100],
    "cut late": encode(photo(200, 200))[:-300],
    "cut png": encode(photo(), "PNG")[:-900],
}


def check_against_pillow(files, path):
    for name, image in zip(files, images([T.Decode()], files.values(), path), strict=True):
        assert image.equal(as_pillow_shows(files[name])), name
    steps = [T.Decode(), T.RandomResizedCrop(20)]
    assert {image.shape for image in images(steps, files.values(), path)} == {(3, 20, 20)}


@on_both_paths
def test_ordinary_files_look_as_in_pillow(path):
    check_against_pillow(ORDINARY, path)


@on_both_paths
def test_real_ordinary_files_look_as_in_pillow(path):
    folder = real_data("images/ordinary")
    found = sources.ImageFolder(folder)
    assert len(found) == len(list(folder.iterdir()))
    check_against_pillow({name: found[n]["image"] for n, name in enumerate(found.paths)}, path)


@on_both_paths
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_of_a_turned_photo(orientation, path):
    file = turned(orientation)
    (image,) = images([T.Decode(), T.CenterCrop((21, 9)), T.RandomHorizontalFlip(1)], [file], path)
    whole = as_pillow_shows(file)
    top, left = round((whole.shape[1] - 21) / 2), round((whole.shape[2] - 9) / 2)
    assert_close(image, whole[:, top : top + 21, left : left + 9].flip(2))


def test_exif_can_be_ignored():
    assert images([T.Decode(exif=False)], [turned(6)])[0].equal(as_pillow_shows(JPEG))


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_whatever_the_crop(tmp_path, name):
    for file, data in {"a.jpg": JPEG, "b.jpg": DAMAGED[name], "c.jpg": JPEG}.items():
        (tmp_path / file).write_bytes(data)
    made = loader(sources.ImageFolder(tmp_path), 3, transform=[T.Decode(), T.RandomCrop(4)])
    for _ in range(5):
        with pytest.raises(raydl.SampleError, match="b.jpg") as caught:
            next(iter(made))
        assert (caught.value.index, caught.value.file) == (1, str(tmp_path / "b.jpg"))
        made.set_epoch(_ + 1)


def test_real_damaged_files_are_named():
    found = sources.ImageFolder(real_data("images/damaged"))
    for index, path in enumerate(found.paths):
        with pytest.raises(raydl.SampleError, match=path):
            list(loader(found.subset([index]), 1, transform=[T.Decode(), T.CenterCrop(2)]))
