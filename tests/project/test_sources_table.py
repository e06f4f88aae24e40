"""Each line of the table that opens docs/sources.md reads data, which `raydl inspect` recognizes.

For a new row, write its files in `place`.
"""

import ast
import json
import re

import numpy as np
import pytest
import ray.data

from examples.movies import draw_videos
from examples.reaching import draw_demonstrations
from examples.scenes import draw_coco
from raydl import Readers, sources
from raydl.cli import main
from raydl.errors import RaydlError
from testbed import http
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers import layouts, tables, their_writers
from tests.helpers.support import REPOSITORY, loader, rows, write_photos

_, TABLE = (REPOSITORY / "docs/sources.md").read_text().split("| My data is... |")
ROWS = TABLE.partition("\n\n")[0].splitlines()[2:]
LINES = [row.split(" | ")[1].strip("`") for row in ROWS]
# Their paths alone do not say that they are meant.
NOT_DETECTED = ("Frames", "Table")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("table")
    write_photos(place / "photos", {"cat": 2, "dog": 2})
    draw_videos(place / "videos", 1)
    draw_demonstrations(place / "robot", 1)
    draw_coco(place / "coco", 2)
    for name in ("clicks", "more-clicks"):
        write_parquet(place / name / "0.parquet", {"label": [1, 0]})
    (place / "logs").mkdir()
    (place / "logs/0.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    for number in range(4):
        write_tar(place / f"train-{number:03}.tar", [{"txt": b"words"}])
    write_tfrecord(place / "records-0", [{"label": (1, "int")}])
    (place / "tokens").mkdir()
    np.arange(2048, dtype=np.uint16).tofile(place / "tokens/0.bin")
    layouts.write_examples(place)
    tables.write_examples(place)
    their_writers.write_examples(place)
    return place


@pytest.fixture
def server(place):
    with http.Server(place) as server:
        yield server


@pytest.fixture(autouse=True)
def _in_place(place, monkeypatch):
    monkeypatch.chdir(place)


def path_and_split(line):
    """Returns those of a line whose source follows from its path, and otherwise `None`."""
    call = ast.parse(line, mode="eval").body
    if call.func.attr in NOT_DETECTED or not isinstance(call.args[0], ast.Constant):
        return None
    if "://" in call.args[0].value or "dtype=" in line:
        return None
    if call.func.attr == "Coco":
        return call.args[1].value, []
    splits = [each.value.value for each in call.keywords if each.arg == "split"]
    return call.args[0].value, splits


def source_of(line):
    return re.match(r"sources\.(\w+)", line)[1]


def build(line, place, request):
    if "ray." in line:
        request.getfixturevalue("cluster")
    if "urls.csv" in line:
        url = request.getfixturevalue("server").url("photos/cat/000.jpg")
        (place / "urls.csv").write_text(f"id,url\n0,{url}\n")
    if "hf://" in line:
        with open("clicks/0.parquet", "rb") as file:
            request.getfixturevalue("hub").push({"train.parquet": file.read()})
    return eval(line, {"sources": sources, "ray": ray})


def marked(line):
    marks = {"ray.": pytest.mark.ray, "Delta": tables.NEEDS_DELTA}
    return pytest.param(line, marks=[mark for word, mark in marks.items() if word in line])


@pytest.mark.parametrize("line", list(map(marked, LINES)))
def test_a_line_gives_a_batch(line, place, request):
    batch = next(iter(loader(build(line, place, request), 1)))
    assert batch.valid.tolist() == [True] and len(batch) > 0


@pytest.mark.parametrize(
    "line",
    [line for line in LINES if re.search(r"photos\.zip|urls\.csv|hf://|Yolo|\.h5", line)],
)
def test_a_reader_process_gives_the_same(line, place, request, cluster):
    """These sources hold archives, clients or open files, which must reach the reader."""
    source = build(line, place, request)
    here = [(list(batch), rows(batch)) for batch in loader(source, 1)]
    with loader(source, 1, readers=Readers(per_shard=1)) as there:
        assert here and [(list(batch), rows(batch)) for batch in there] == here


@pytest.mark.parametrize("line", list(map(marked, filter(path_and_split, LINES))))
def test_inspect_and_another_source_name_the_source_of_a_line(line, capsys):
    path, splits = path_and_split(line)
    assert main(["inspect", path, "--json", *(f"--split={split}" for split in splits)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["source"] == source_of(line) and found["bytes"] > 0
    if found["source"] != "Stream":
        assert found["samples"] == len(eval(line, {"sources": sources}))

    wrong = sources.TFRecord if found["source"] == "Parquet" else sources.Parquet
    with pytest.raises(RaydlError, match=rf"The path holds .*sources\.{source_of(line)}\b"):
        wrong(path)


def test_every_source_of_stored_data_has_a_line():
    others = {"Array", "File", "Iterable", "Mix", "Pack", "Preprocess", "Selection", "Source"}
    others |= {"ChunkLayout", "Chunked", "ChunkedTable", "Storage"}
    assert set(sources.__all__) - {*others, "batched"} == set(map(source_of, LINES))


def test_an_error_about_the_right_format_names_no_other():
    with pytest.raises(RaydlError, match="absent") as caught:
        sources.Parquet("clicks", ["absent"])
    assert "The path holds" not in str(caught.value)


def test_a_server_is_asked_only_about_an_error_in_its_files(place):
    with http.Server(place) as server:
        url = server.url("train-000.tar")
        with pytest.raises(RaydlError, match="max_row_group_bytes"):
            sources.Parquet(url, max_row_group_bytes=0)
        assert server.connections == 0
        with pytest.raises(RaydlError, match=r"use sources\.WebDataset"):
            sources.Parquet(url)
