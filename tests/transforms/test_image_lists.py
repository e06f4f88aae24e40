"""Rows hold any number of images, in any form, and are resized to a budget of pixels."""

import base64
import io
import json

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, BadImage, DataError, SampleError
from raydl.imaging import encoded
from tests.helpers.support import encode, loader, photo, real_data

PHOTOS = [photo(40 + 9 * n, 90 - 7 * n, n) for n in range(4)]
FILES = [encode(each, "PNG") for each in PHOTOS]
LAYOUTS = [[[], []], [[], [0, 1]], [[2], [], [3]], [], [[1]]]
RNG = np.random.default_rng(0)


def turned(image, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(image, format, exif=exif, **options)


def nested(layout, change):
    return [[change(each) for each in document] for document in layout]


def pixels(tensor):
    return tensor.permute(1, 2, 0).tolist()


@pytest.fixture
def folder(tmp_path):
    for number, data in enumerate(FILES):
        (tmp_path / f"{number}.png").write_bytes(data)
    return tmp_path


@pytest.mark.parametrize("start", [0, 1, 3])
@pytest.mark.parametrize("form", ["bytes", "path", "File", "struct", "struct of a path", "data"])
def test_lists_of_lists_decode_in_every_form(form, start, folder):
    forms = {
        "bytes": FILES.__getitem__,
        "path": "{}.png".format,
        "File": lambda n: sources.File(folder / f"{n}.png"),
        "struct": lambda n: {"bytes": FILES[n], "path": "gone.png"},
        "struct of a path": lambda n: {"bytes": None, "path": f"{n}.png"},
        "data": lambda n: "data:image/png;base64," + base64.b64encode(FILES[n]).decode(),
    }
    layouts = LAYOUTS[start:] + LAYOUTS[:start]
    rows = [{"images": nested(layout, forms[form])} for layout in layouts]
    stored = [rows]
    if form != "File":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
        stored.append(sources.Parquet(folder / "a.parquet"))
    root = None if form in ("bytes", "File", "struct") else folder
    steps = [T.Decode("images", root=root), T.RandomHorizontalFlip(1, field="images")]
    mirrored = [np.asarray(ImageOps.mirror(each)).tolist() for each in PHOTOS]
    for source in stored:
        made = loader(source, 1, transform=steps, collate={"images": collate.List()})
        for batch in made:
            (images,) = batch["images"]
            assert all(type(document) is list for document in images)
            assert nested(images, pixels) == nested(layouts[batch.indices[0]], mirrored.__getitem__)


def test_paths_in_json_lines_need_a_root(folder):
    rows = [{"image": f"{n}.png", "images": [f"{n}.png"] * (n % 2)} for n in range(4)]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stream = sources.Stream(folder / "a.jsonl", shuffle_buffer=0)
    for field in ("image", "images"):
        steps = [T.Select([field]), T.Decode(field, root=folder), T.CenterCrop(8, field=field)]
        batch = next(iter(loader(stream, 4, transform=steps, collate={field: collate.List()})))
        assert sorted(map(len, batch[field])) == ([3] * 4 if field == "image" else [0, 0, 1, 1])
        with pytest.raises((ArgumentError, SampleError), match=r"Decode\(root="):
            next(iter(loader(stream, 4, transform=[T.Decode(field)], collate=list)))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_the_background_shows_through(mode):
    image = PHOTOS[0].convert("RGBA")
    image.putalpha(PHOTOS[0].getchannel("R").point(lambda value: value * (value > 100)))
    data = turned(image.convert(mode), 6, "PNG")
    front = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", front.size, (255, 0, 9)), front)
    for given in (data, Image.open(io.BytesIO(data))):
        result = T.Decode(background=(255, 0, 9))({"image": given}, RNG)["image"]
        assert pixels(result) == np.asarray(expected.convert("RGB")).tolist()


def test_tokens_are_counted_without_decoding(tmp_path, monkeypatch):
    image = photo(100, 230)
    files = [turned(image, 6, format) for format in ("JPEG", "PNG", "WEBP", "TIFF")]
    files.append(turned(image, 8, icc_profile=bytes(100_000)))  # A long header.
    resize = T.ResizeToBudget(max_pixels=16 * 16 * 40, multiple=16)
    for data in files:
        assert resize(T.Decode()({"image": data}, RNG), RNG)["image"].shape == (3, 144, 64)

    store = fsspec.filesystem("memory")  # It counts as remote.
    monkeypatch.delattr(encoded, "pillow_pixels")
    for data in files:
        (tmp_path / "a").write_bytes(data)
        forms = [[], [data, "a"], [sources.File(tmp_path / "a"), Image.open(io.BytesIO(data))]]
        assert resize.count_tokens(forms, root=tmp_path) == 4 * 36
        store.pipe("/counted/a", data)
        assert resize.count_tokens([sources.File("/counted/a", store)] * 70) == 70 * 36
    assert resize.count_tokens(None) == resize.count_tokens([]) == 0
    with pytest.raises(BadImage, match="image 1: it is no image"):
        resize.count_tokens([files[0], b"text"])
    with pytest.raises(DataError, match="gone"):
        resize.count_tokens("gone", root=tmp_path)


def test_odd_files_get_the_size_that_their_headers_promise():
    resize = T.ResizeToBudget(max_pixels=10_000, multiple=4)
    for path in (real_data("images") / "ordinary").iterdir():
        if path.name != "thin.jpg":
            image = resize(T.Decode(root=".")({"image": path}, RNG), RNG)["image"]
            assert image[0].numel() == resize.count_tokens(path) * 16, path.name


def test_a_budget_must_be_possible():
    with pytest.raises(ArgumentError, match="max_pixels"):
        T.ResizeToBudget(max_pixels=100, multiple=28)
    with pytest.raises(ArgumentError, match="min_pixels"):
        T.ResizeToBudget(max_pixels=1000, multiple=28, min_pixels=2000)
