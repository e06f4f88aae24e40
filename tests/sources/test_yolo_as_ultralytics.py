"""`Yolo` finds the images and objects that the dataset of Ultralytics 8.4 does.

The expected values are those that its `YOLODataset` gave for these files. It sorts the objects of
a file that repeats a line, so their order does not count.
"""

import numpy as np
import pytest

from raydl import sources
from raydl.errors import PathError
from tests.helpers.layouts import write
from tests.helpers.support import encode, photo

# Each image's width tells which it is.
A, B, C = (encode(photo(40, width)) for width in (20, 40, 80))
BOX = "1 0.5 0.5 0.5 0.25"
FILES = {
    "set/images/train/a.jpg": A,
    "set/images/train/deep/b.1.JPG": B,
    "set/images/train/.c.jpg": C,
    "set/images/val/c.jpeg": C,
    "set/labels/train/a.txt": BOX,
    "set/labels/train/deep/b.1.txt": "\ufeff0.0\t0.25 0.25  5e-1 0.5 \r\n\r\n",
}
IN_A = (20, [[1, 5, 15, 15, 25]])
IN_B = (40, [[0, 0, 0, 20, 20]])
IN_C = (80, [])
# The entries of set/data.yaml, further files, and each image's width with its objects.
CASES = {
    "folder": ("train: images/train", {}, [IN_A, IN_B]),
    "folders": (
        "train: [images/val, images/train]",
        {"set/labels/val/c.txt": ""},
        [IN_A, IN_B, IN_C],
    ),
    "a folder twice": ("train: [images/train, images/train/deep]", {}, [IN_A, IN_B, IN_B]),
    "path": ("path: set/images\ntrain: train", {}, [IN_A, IN_B]),
    "roboflow": ("train: ../images/train", {}, [IN_A, IN_B]),
    "the last images folder counts": (
        "train: images/train/images",
        {"set/images/train/images/a.jpg": A, "set/images/train/labels/a.txt": BOX},
        [IN_A],
    ),
    "labels beside images": ("train: own", {"set/own/a.jpg": A, "set/own/a.txt": BOX}, [IN_A]),
    "a list that repeats": (
        "train: list.txt",
        {"set/list.txt": "./images/val/c.jpeg\n" + "./images/train/a.jpg\n" * 2},
        [IN_A, IN_A, IN_C],
    ),
    "a list from the working folder": (
        "train: list.txt",
        {"set/list.txt": "set/images/train/a.jpg"},
        [IN_A],
    ),
    "a line twice": (
        "train: images/train",
        {"set/labels/train/a.txt": f"{BOX}\n1 .5 .5 .50 .25\n0 .5 .5 .5 .25"},
        [(20, [[0, 5, 15, 15, 25], [1, 5, 15, 15, 25]]), IN_B],
    ),
    "polygons with one box": (
        "train: images/train",
        {"set/labels/train/a.txt": "0 0 0 1 0 1 .5\n0 0 0 0 .5 1 .5\n0 0 0 1 0 1 .5"},
        [(20, [[0, 0, 0, 20, 20]] * 2), IN_B],
    ),
    "past the edge": (
        "train: images/train",
        {"set/labels/train/a.txt": "0 1 1 .5 .5"},
        [(20, [[0, 15, 30, 25, 50]]), IN_B],
    ),
}


def write_case(root, name):
    entries, files, _ = CASES[name]
    description = f"{entries}\nval: {root}/set/images/val\nnames: [cat, dog]"
    write(root, {**FILES, **files, "set/data.yaml": description})
    return root / "set/data.yaml"


def found_in(source):
    widths = (source.aspect_ratios * 40).tolist()
    samples = [source[index] for index in range(len(source))]
    objects = [np.column_stack([each["labels"], each["boxes"]]).tolist() for each in samples]
    return list(zip(widths, map(sorted, objects), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_layout(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    *_, wanted = CASES[name]
    assert found_in(sources.Yolo(write_case(tmp_path, name), split="train")) == wanted


def test_what_two_splits_share_counts_once(tmp_path):
    description = "train: images/train\nminival: images/train/deep\nnc: 2"
    write(tmp_path, {**FILES, "set/data.yaml": description})
    assert found_in(sources.Yolo(tmp_path / "set", split="minival")) == [IN_B]
    assert found_in(sources.Yolo(tmp_path / "set", split="all")) == [IN_A, IN_B]


def test_a_place_with_two_meanings(tmp_path):
    """Ultralytics would take the outer folder."""
    file = write_case(tmp_path, "roboflow")
    write(tmp_path, {"images/train/c.jpg": C, "labels/train/c.txt": ""})
    with pytest.raises(PathError, match=r"may mean .*add `path: \.`"):
        sources.Yolo(file, split="train")
    file.write_text(f"path: .\n{file.read_text()}")
    assert found_in(sources.Yolo(file, split="train")) == [IN_C]
