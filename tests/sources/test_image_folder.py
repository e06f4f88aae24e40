import os
import re
from ast import literal_eval

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import sources
from raydl.core.splitting import split_indices
from raydl.errors import ArgumentError
from tests.helpers.support import encode, photo, real_data, write_photos


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(photo(8, 8)))
    return root


def assert_as_torchvision(root):
    ours, theirs = sources.ImageFolder(root), torchvision.datasets.ImageFolder(root)
    assert ours.classes == theirs.classes
    assert list(zip(ours.paths, ours.labels.tolist(), strict=True)) == theirs.samples


def test_order_and_numbers_are_torchvision_s(tmp_path):
    names = [
        "b/10.jpg",
        "b/9.JPG",
        "b/Z.PnG",
        "b/a/1.jpg",
        "b/a-b/1.jpg",
        "b/a/z/0.jpeg",
        "B/é [1].jpg",
    ]
    root = touch(tmp_path / "root", *names, "10/x.webp", "2/x.jpg")
    touch(tmp_path, "elsewhere/far.jpg")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "2" / "link.jpg").symlink_to(tmp_path / "elsewhere" / "far.jpg")
    assert_as_torchvision(str(root))


def test_real_photos_are_listed_as_torchvision_lists_them():
    assert_as_torchvision(str(real_data("flowers")))


def test_stray_files_and_link_loops_are_passed_over(tmp_path):
    strays = [".DS_Store", "a/._1.jpg", "__MACOSX/a/1.jpg", "a/Thumbs.db", "LICENSE.txt"]
    touch(tmp_path, "a/1.jpg", *strays, ".ipynb_checkpoints/1.jpg", "a/.ipynb_checkpoints/1.jpg")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    found = sources.ImageFolder(tmp_path)
    assert (found.classes, list(found.paths)) == (["a"], [str(tmp_path / "a/1.jpg")])


def test_a_name_that_is_not_utf8(tmp_path):
    touch(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert sources.ImageFolder(tmp_path)[0]["image"].startswith(b"\xff\xd8")


def test_relative_paths_and_home(tmp_path, monkeypatch):
    touch(tmp_path, "data/a/1.jpg")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    found = [sources.ImageFolder("data/"), sources.ImageFolder("~/data")]
    monkeypatch.chdir("/")
    assert found[0][0] == found[1][-1] == {"image": encode(photo(8, 8)), "label": 0}


def test_a_flat_folder_has_no_labels(tmp_path):
    flat = sources.ImageFolder(touch(tmp_path, "1.jpg", "2.png", "notes/readme.txt"))
    assert (len(flat), flat.classes, flat.labels, list(flat[0])) == (2, [], None, ["image"])
    with pytest.raises(ValueError, match="no column 'label'"):
        flat.split([0.5, 0.5], stratify="label")


def test_classes_choose_and_number_the_folders(folder):
    chosen = sources.ImageFolder(folder, classes=["cat", "ant"])
    assert chosen.labels.tolist() == [0] * 5 + [1] * 12
    assert set(sources.ImageFolder(folder, classes=["dog", "cat"]).labels) == {1}
    with pytest.raises(ArgumentError, match="'Bees'.*'bee'"):
        sources.ImageFolder(folder, classes=["Bees", "cat"])
    with pytest.raises(FileNotFoundError, match="'ant', 'bee', 'cat'"):
        sources.ImageFolder(folder, classes=["dog"])


def test_images_without_a_class_are_not_lost_in_silence(tmp_path):
    touch(tmp_path, "a/1.jpg", "a/2.jpg", "cover.jpg")
    with pytest.raises(ArgumentError, match="cover.jpg.*classes="):
        sources.ImageFolder(tmp_path)
    assert sources.ImageFolder(tmp_path, ["a"]).labels.tolist() == [0, 0]
    assert list(sources.ImageFolder(tmp_path, []).paths) == [str(tmp_path / "cover.jpg")]


def test_a_folder_without_images_does_not_renumber_the_classes_in_silence(tmp_path):
    touch(tmp_path, "annotations/1.xml", "cat/1.jpg")
    (tmp_path / "annotations/1.xml").write_text("<annotation/>")
    with pytest.raises(ArgumentError, match="'annotations'.*classes="):
        sources.ImageFolder(tmp_path)
    assert sources.ImageFolder(tmp_path, ["cat"]).labels.tolist() == [0]
    assert sources.ImageFolder(tmp_path, ["annotations", "cat"]).labels.tolist() == [1]


@pytest.mark.parametrize("name", ["a/2.HEIC", "a/2", "a/2.jpg_large", "a/2.jpg.crdownload"])
def test_images_under_other_names_are_not_lost_in_silence(tmp_path, name):
    touch(tmp_path, "a/1.jpg", name)
    with pytest.raises(ArgumentError, match=name) as raised:
        sources.ImageFolder(tmp_path)
    without, with_them = map(literal_eval, re.findall(r"extensions=(\[.*?\])", str(raised.value)))
    assert len(sources.ImageFolder(tmp_path, extensions=without)) == 1
    assert len(sources.ImageFolder(tmp_path, extensions=with_them)) == 2


def test_captions_and_raw_files_beside_the_images_are_no_error(tmp_path):
    touch(tmp_path, "a/1.jpg", "a/1.CR2", "a/1.jpg.bak")
    for name in ("a/1.txt", "a/1.xmp", "a/2.json", "a/labels", "metadata.csv", "a/3.npy"):
        (tmp_path / name).write_text("A cat.")
    assert len(sources.ImageFolder(tmp_path)) == 1


@pytest.mark.parametrize("name", ["missing", "empty", "text", "text/notes.txt"])
def test_no_images_is_an_error_that_names_the_path(tmp_path, name):
    (tmp_path / "empty").mkdir()
    touch(tmp_path, "text/notes.txt")
    with pytest.raises(raydl.RaydlError, match=str(tmp_path / name)):
        sources.ImageFolder(tmp_path / name)


def test_a_broken_link_is_named(tmp_path):
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(raydl.SampleError, match="gone.jpg"):
        sources.ImageFolder(tmp_path)[0]


def test_subset(photos):
    part = photos.subset([25, 0, 13]).subset([2, 0])
    assert [part[0], part[1]] == [photos[13], photos[25]]
    assert (part.labels.tolist(), part.classes) == ([1, 2], photos.classes)
    assert list(part.paths) == [photos.paths[13], photos.paths[25]]
    with pytest.raises(ValueError, match="index 26.*26 samples"):
        photos.subset([26])
    with pytest.raises(TypeError, match="flatnonzero"):
        photos.subset(photos.labels == 1)


def test_split(tmp_path):
    photos = sources.ImageFolder(write_photos(tmp_path, {"a": 30, "b": 10}))
    train, held_out = photos.split([0.8, 0.2], stratify="label")
    assert np.bincount(held_out.labels).tolist() == [6, 2]
    assert sorted([*train.paths, *held_out.paths]) == list(photos.paths)
    assert photos.split([0.8, 0.2], stratify="label")[1].paths == held_out.paths
    assert photos.split([0.8, 0.2], stratify="label", seed=1)[1].paths != held_out.paths
    with pytest.raises(ValueError, match="add up to 1"):
        photos.split([80, 20])


@given(
    st.lists(st.integers(0, 30), min_size=1), st.lists(st.integers(1, 9), min_size=1, max_size=4)
)
def test_any_split_is_a_partition_in_proportion(labels, weights):
    labels, fractions = np.array(labels), np.array(weights) / sum(weights)
    parts = split_indices(len(labels), fractions, labels, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * len(labels)) < 1.5
        by_class = np.bincount(labels[part], minlength=31)
        assert np.abs(by_class - fraction * np.bincount(labels, minlength=31)).max() < 2.5
