"""Data that one path does not describe in full is opened, or the error has the line to write."""

import json
import re

import numpy as np
import pytest

from raydl import sources
from tests.helpers import their_writers
from tests.helpers.layouts import write
from tests.helpers.support import encode, photo

PHOTO = encode(photo())
TOKENS = np.random.default_rng(0).integers(0, 50_000, 5000)


@pytest.fixture(autouse=True)
def _in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def coco(count):
    images = [{"id": n, "width": 64, "height": 48, "file_name": f"{n}.jpg"} for n in range(count)]
    objects = [{"id": 1, "image_id": 0, "category_id": 3, "bbox": [1, 2, 3, 4]}]
    categories = [{"id": 3, "name": "cat"}]
    return json.dumps({"images": images, "annotations": objects, "categories": categories})


def photos(*folders):
    return {f"{folder}/{number}.jpg": PHOTO for folder in folders for number in range(2)}


OFFICIAL = {
    **photos("train2017", "val2017"),
    "annotations/captions_val2017.json": coco(1),
    "annotations/instances_train2017.json": coco(1),
    "annotations/instances_val2017.json": coco(2),
}
ROBOFLOW = {
    **photos("train", "valid"),
    "train/_annotations.coco.json": coco(1),
    "valid/_annotations.coco.json": coco(2),
}


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({**photos("."), "labels.json": coco(2)}, ["data"]),
        ({**photos("images"), "result.json": coco(2)}, ["data"]),
        ({**photos("images/a", "images/b"), "annotations/b.json": coco(2)}, ["data"]),
        (OFFICIAL, ["data", "--split=val"]),
        (OFFICIAL, ["data/annotations/instances_val2017.json"]),
        (ROBOFLOW, ["data", "--split=val"]),
        (ROBOFLOW, ["data/valid", "--format=coco"]),
    ],
)
def test_coco_layouts(tmp_path, run, files, arguments):
    write(tmp_path / "data", files)
    code, found = run("inspect", *arguments, "--json")
    assert (code, found["source"], found["samples"], found["classes"]) == (0, "Coco", 2, {"cat": 1})
    assert run("check", *arguments)[0] == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": coco(2)}, r'not beside it\. Write sources\.Coco\("FOLDER", ".*a\.json"\)'),
        ({"a.json": coco(2), **photos("day", "night")}, r"may be those in .*sources\.Coco\("),
        (OFFICIAL, "instances_train2017.*instances_val2017.*--split"),
    ],
)
def test_coco_that_needs_an_argument(tmp_path, run, files, message):
    code, text = run("inspect", write(tmp_path / "data", files))
    assert code == 2 and re.search(message, text)


def test_other_json_is_no_coco(tmp_path, run):
    write(tmp_path, {"rows/a.json": f"{coco(1)}\n{coco(2)}\n", "array.json": f"[{coco(1)}]"})
    write(tmp_path / "photos", {**photos("cat"), "labels.json": '{"images": ["0.jpg"]}'})
    found = [run("inspect", path, "--json")[1] for path in ("rows", "array.json", "photos")]
    assert [each["source"] for each in found] == ["Stream", "Stream", "ImageFolder"]


@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_the_line_for_bare_token_files_reads_them(tmp_path, run, name, dtype, is_folder):
    tokens = TOKENS.astype(dtype)
    if name == "a.npy":
        np.save(name, tokens)
    else:
        tokens.tofile(name)
    path = tmp_path if is_folder else name
    code, text = run("inspect", path)
    (line,) = re.findall(r"sources\.Tokens\(.*?\)", text)
    assert code == 2 and "--length" in text
    assert eval(line, {"sources": sources})[1]["input_ids"].tolist() == tokens[2048:4096].tolist()
    _, found = run("inspect", path, "--length=1000", f"--dtype={dtype}", "--json")
    assert (found["source"], found["samples"]) == ("Tokens", 5)


def test_arrays_that_may_be_tokens(run):
    np.save("flat.npy", TOKENS)
    np.save("short.npy", TOKENS.astype(np.uint16))
    np.save("floats.npy", TOKENS / 2)
    assert re.search(r'(?s)ArrayFiles.*sources\.Tokens\("flat\.npy"', run("inspect", "flat.npy")[1])
    assert run("inspect", "short.npy", "--format=arrays", "--json")[1]["samples"] == len(TOKENS)
    assert "token" not in run("inspect", "floats.npy")[1].lower()
    assert "--format tokens" in run("inspect", "floats.npy", "--length=8")[1]


def test_megatrons_index(tmp_path, run):
    (tmp_path / "all").mkdir()
    their_writers.write_examples(tmp_path / "all")
    (tmp_path / "data").mkdir()
    for file in tmp_path.glob("all/corpus_text_document.*"):
        file.rename(f"data/a{file.suffix}")
    _, found = run("inspect", "data/a.idx", "--json")
    assert (found["source"], found["samples"]) == ("Tokens", len(sources.Tokens("data/a")))
    (tmp_path / "data/a.bin").unlink()
    for path in ("data/a.idx", "data"):
        code, text = run("inspect", path)
        assert code == 2 and re.search(r'a\.bin, do not exist.*sources\.Tokens\(".*data/a"\)', text)
