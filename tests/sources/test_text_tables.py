"""JSON arrays, text files as a `Table`, and the files that rows name."""

import gzip
import io
import json
import pickle
import random

import numpy as np
import pyarrow.compute as pc
import pytest

from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, DataError, RaydlError, SampleError
from raydl.formats.options import Options
from raydl.formats.text import json_array
from testbed.writers import write_parquet
from tests.helpers.support import encode, loader, photo

CHATS = [
    {"id": 0, "score": 1, "turns": [{"from": "human", "value": 'a "]}, \\'}]},
    {"id": 1, "score": 0.5, "turns": [{"from": "gpt", "calls": {"n": 1}}], "image": "é.jpg"},
    {"id": 2, "score": None, "turns": []},
]
TEXTS = {
    "a.json": json.dumps(CHATS, indent=2, ensure_ascii=False),
    "lines.json": "\n".join(map(json.dumps, CHATS)),
    "a.jsonl": "\n\n".join(map(json.dumps, CHATS)),
    "a.csv": "id;zip;price;count\n0;00501;1,5;\n1;10001;2;7\n2;10002;;8\n",
    "a.txt": "one\n\nthree\n",
}


def write(path, text):
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def batches(source, size=2, **options):
    if not isinstance(source, sources.Stream):
        options["sampler"] = samplers.Sequential()
    return [repr(dict(batch)) for batch in loader(source, size, **options)]


@pytest.mark.parametrize("name", TEXTS)
def test_a_table_gives_the_batches_of_a_stream(tmp_path, name):
    path = write(tmp_path / name, TEXTS[name])
    table = pickle.loads(pickle.dumps(sources.Table(path)))
    assert len(table) == 3
    assert batches(table) == batches(sources.Stream(path, shuffle_buffer=0, lanes=1))


@pytest.mark.parametrize("format", [None, "json"])
def test_an_array_has_the_rows_that_python_reads(tmp_path, format):
    write(tmp_path / "0.json.gz", gzip.compress(b"\xef\xbb\xbf\r\n" + TEXTS["a.json"].encode()))
    write(tmp_path / "1.json", " [ ]\n")
    write(tmp_path / "2.json", json.dumps(CHATS[:1]))
    expected = [{"image": None, **row} for row in CHATS + CHATS[:1]]
    assert list(sources.Table(tmp_path / "*", format=format)) == expected


def test_items_are_found_wherever_a_piece_ends(monkeypatch):
    monkeypatch.setattr(json_array, "_BYTES_TO_TELL", 1)
    chance = random.Random(0)
    texts = ["".join(chance.choices('\\"[]{},é ', k=6)) for _ in range(12)]
    rows = [{text: [text, {"a": [text]}]} for text in texts]
    stored = json.dumps(rows, ensure_ascii=False).encode()
    for size in (1, 2, 3, 7, 50):
        items = json_array._items(io.BytesIO(stored), "a.json", Options(), size)
        assert list(map(json.loads, items)) == rows


def test_a_stream_of_an_array_resumes(tmp_path):
    path = write(tmp_path / "a.json", json.dumps([{"n": n} for n in range(2500)]))

    def build():
        return loader(sources.Stream(path, shuffle_buffer=100, lanes=2), 500)

    whole = [batch["n"].tolist() for batch in build()]
    assert sorted(np.concatenate(whole)) == list(range(2500))
    first = build()
    steps = iter(first)
    for _ in range(3):
        next(steps)
    resumed = build()
    resumed.load_state_dict(first.state_dict())
    assert [batch["n"].tolist() for batch in resumed] == whole[3:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2', "cut off.*row 1"),
        ('[{"a": 1},', "cut off"),
        ('[{"a": 1}]\n[{"a": 2}]', "not one JSON array"),
        ('[{"a": 1}}', "not one JSON array"),
        ('{\n"data": [{"a": 1}]}', "one JSON document"),
        ("[]", "no rows"),
    ],
)
def test_a_broken_array_is_an_error_that_names_it(tmp_path, text, message):
    with pytest.raises(DataError, match=message) as raised:
        sources.Table(write(tmp_path / "broken.json", text))
    assert "broken.json" in str(raised.value)


def test_a_bad_row_is_a_bad_sample_with_its_place(tmp_path):
    table = sources.Table(write(tmp_path / "a.jsonl", '{"n": 0}\n\n{"n": oops}\n{"n": 2}\n'))
    with pytest.raises(SampleError, match="a.jsonl.*line 3"):
        table[1]
    ordered = loader(table, 3, sampler=samplers.Sequential())
    found = [origin for (origin,) in ordered.origins(0, 0)]
    assert [origin.row for origin in found] == [0, 2, 3]
    (batch,) = loader(table, 3, sampler=samplers.Sequential(), exclude=found[1:2])
    assert batch["n"][batch.valid].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_late_fraction_makes_floats_of_every_batch(tmp_path, name):
    values = [*range(1100), 0.5]
    lines = [f'{{"n": {n}}}' for n in values] if name == "a.jsonl" else ["n", *map(str, values)]
    table = sources.Table(write(tmp_path / name, "\n".join(lines)))
    found = [batch["n"].numpy() for batch in loader(table, 367, sampler=samplers.Sequential())]
    assert {each.dtype.name for each in found} == {"float64"}
    assert np.concatenate(found).tolist() == values


def test_a_table_of_files_takes_the_arguments_of_a_stream(tmp_path):
    write(tmp_path / "train.jsonl", TEXTS["a.jsonl"])
    write(tmp_path / "test.jsonl", '{"id": 9}')
    table = sources.Table(tmp_path, split="train", columns=["score"], fill_null={"score": -1})
    assert table.column("score").tolist() == [1, 0.5, -1]
    with pytest.raises(ArgumentError, match="max_bytes=10.*Stream"):
        sources.Table(tmp_path, split="all", max_bytes=10)
    with pytest.raises(ArgumentError, match="for a Table of files"):
        sources.Table({"a": [1]}, columns=["a"])


def test_a_changed_sample_leaves_the_table_alone_and_a_changed_file_is_refused(tmp_path):
    table = sources.Table(write(tmp_path / "a.json", TEXTS["a.json"]))
    table[0]["turns"].clear()
    assert table[0]["turns"] == CHATS[0]["turns"]
    first = loader(table, 1)
    next(iter(first))
    state = first.state_dict()
    changed = write(tmp_path / "a.json", TEXTS["a.json"].replace("human", "woman"))
    with pytest.raises(RaydlError, match="other bytes"):
        loader(sources.Table(changed), 1).load_state_dict(state)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [write(tmp_path / f"{n}.jpg", encode(photo(8, 8, n))).read_bytes() for n in range(3)]


def test_parquet_rows_name_files(tmp_path, photos):
    path = write_parquet(tmp_path / "a.parquet", {"id": [0, 1, None, 2, 7], "n": [0, 1, 2, 3, 4]})
    source = sources.Parquet(path, ["n"], files={"image": "{id}.jpg"}, filter=pc.field("n") > 0)
    assert [source[0], source[2]] == [{"n": 1, "image": photos[1]}, {"n": 3, "image": photos[2]}]
    for index, message in {1: "made from a null", 3: "7.jpg"}.items():
        with pytest.raises(SampleError, match=message):
            source[index]
    good = loader(source.subset([2]), 1, transform=T.Decode())
    assert next(iter(good))["image"].shape == (1, 3, 8, 8)
    assert good.origins(0, 0) == [[(0, str(path), 3)]]
    with pytest.raises(RaydlError, match="no column 'name'"):
        sources.Parquet(path, files={"image": "{name}.jpg"})


def test_lists_of_paths_give_lists_of_files(tmp_path, photos):
    rows = [{"names": ["2.jpg", "0.jpg"], "id": 1}, {"names": None, "id": 2, "more": 1}]
    files = {"images": "{names}", "pair": ["{first}.jpg", "{id}.jpg"]}
    path = write(tmp_path / "a.json", json.dumps([{**row, "first": 0} for row in rows]))
    source = sources.Table(path, files)
    assert [row["images"] for row in source] == [[photos[2], photos[0]], []]
    assert [row["pair"] for row in source] == [photos[:2], photos[::2]]
    listed = dict.fromkeys(["images", "names"], collate.List())
    options = {"sampler": samplers.Sequential(), "collate": listed}
    (batch,) = loader(source, 2, transform=T.Decode("images"), **options)
    assert [len(images) for images in batch["images"]] == [2, 0]
    assert batch["more"].dtype.is_floating_point
