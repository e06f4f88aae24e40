"""A small file that would fill the memory is refused quickly, and large ordinary rows are read."""

import io
import json
import random

import pyarrow as pa
import pytest

import raydl
from raydl import sources
from raydl.formats.csv import sheet
from raydl.formats.options import Options
from raydl.formats.text import json_values
from raydl.formats.text import lines as text
from testbed.writers import write_tar
from tests.helpers.streams import read, stream


def write_packed(path, head, unit, megabytes, tail=b"\n"):
    """Compressed parts may follow each other, so one is repeated."""
    codec = {".gz": "gzip", ".zst": "zstd"}[path.suffix]
    parts = (head, unit * (2**20 // len(unit)), tail)
    first, middle, last = (pa.compress(part, codec, asbytes=True) for part in parts)
    path.write_bytes(first + middle * megabytes + last)
    return path


@pytest.mark.parametrize(
    ("name", "head", "unit", "megabytes", "limit"),
    [
        ("a.csv.gz", b'a,b\n1,"', b"x" * 999 + b"\n", 4096, "line 2 .*64,000,000 characters"),
        ("a.csv.zst", b'a,b\n1,"', b"\n", 4096, "line 2 .*1,000,000 lines"),
        ("a.csv.gz", b"a,b\n", b",", 8, "line 2 .*2,000,000 cells"),
        ("a.jsonl.gz", b'{"a": [', b"[],", 16, "line 1: .*4,000,000 lists and objects"),
        ("a.jsonl.zst", b'{"a": [', b"0,", 32, "line 1: .*16,000,000 values"),
    ],
    ids=range(5),
)
def test_a_record_past_a_limit(tmp_path, name, head, unit, megabytes, limit):
    with pytest.raises(raydl.RaydlError, match=f"{name}.*{limit}"):
        list(stream(write_packed(tmp_path / name, head, unit, megabytes)))


@pytest.mark.parametrize("format", ["csv", "jsonl", "text"])
def test_the_limit_of_a_line_counts_bytes(tmp_path, format):
    path = write_packed(tmp_path / "a.gz", b"", "😀".encode(), 8)
    with pytest.raises(raydl.RaydlError, match="line 1 is larger than max_record_bytes"):
        list(stream(path, format=format, max_record_bytes=4 << 20))


def test_marks_inside_strings_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_JSON_CONTAINERS", 10)
    monkeypatch.setattr(json_values, "MAX_JSON_VALUES", 10)
    monkeypatch.setattr(text, "_CHARACTERS_AT_ONCE", 7)
    monkeypatch.setattr(sheet, "MAX_CELLS", 10)
    row = {"path": "C:\\", "code": 'f("[], {},") \\" [],' * 20}
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [row]
    cell = row["code"].replace('"', '""')
    assert read(tmp_path, "a.csv", f'path,code\nC:\\,"{cell}"\n') == [row]

    row["lists"] = [[]] * 20
    with pytest.raises(raydl.SampleError, match="10 lists and objects"):
        read(tmp_path, "a.jsonl", json.dumps(row))
    with pytest.raises(raydl.SampleError, match="10 lists and objects"):
        sources.WebDataset(write_tar(tmp_path / "a.tar", [{"json": row}]))[0]


def test_lines_that_are_read_in_pieces_end_where_python_ends_them(monkeypatch):
    monkeypatch.setattr(text, "_CHARACTERS_AT_ONCE", 3)
    chance = random.Random(0)
    for _ in range(500):
        content = "".join(chance.choices("aaé\r\n", k=chance.randrange(20)))
        plain = io.BufferedReader(io.BytesIO(content.encode()))
        assert list(text.lines(plain, "a.txt", Options())) == list(io.StringIO(content, newline=""))
