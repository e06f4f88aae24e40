"""Skipping to a block of a text file lands where reading would."""

import gzip
import itertools
import random
from contextlib import closing

import pytest

from raydl.errors import DataError
from raydl.formats import base
from raydl.formats.csv.format import CsvFormat
from raydl.formats.csv.sheet import Sheet
from raydl.formats.options import Options
from raydl.formats.registry import open_format
from raydl.formats.text import skipping
from raydl.storage.fetcher import Fetcher

LINES = [
    '{"a": 1}',
    '{"é": "日本"}',
    "",
    " ",
    "\u00a0",
    "\x1c",
    ' {"a": 2}',
    "bad",
    "\udcff",
    "\ufeff",
]
PLAIN = ["a", "12", "", " ", "é", "\u2003", "\udcff", "\ufeff", "x y"]
QUOTED = ['"a"', '"a,\t;b"', '"a\nb"', '"a\r\n\r\nb"', '"say ""a"""', '"""a"']
ODD = ['5" disk', '""', '" "', '""""', '  "a\nb"', ' "a"', 'a""']


@pytest.fixture
def tiny(monkeypatch):
    """Small blocks and pieces, so that every kind of line meets every kind of edge."""
    for module in (base, skipping):
        monkeypatch.setattr(module, "ROWS_A_BLOCK", 4)
        monkeypatch.setattr(module, "BYTES_A_BLOCK", 150)
    monkeypatch.setattr(skipping, "_PAGE", 7)
    monkeypatch.setattr(skipping, "_SMALLEST_EXCERPT", 90)
    monkeypatch.setattr(CsvFormat, "_parse", lambda _, sheet, records: as_parsed(records))


def as_parsed(records):
    return base.Parsed([{"raw": r.raw} for r in records], [r.number for r in records])


def write(path, chance, head, lines):
    ends = chance.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\r"]])
    text = chance.choice(["", "\ufeff"]) + "".join(
        line + chance.choice(ends) for line in head + lines
    )
    data = text[: chance.choice([None, -1])].encode(errors="surrogateescape")
    path.write_bytes(gzip.compress(data) if chance.random() < 0.3 else data)
    return path


def read(format, start, count=None):
    found = []
    with closing(Fetcher()) as fetcher:
        try:
            for block in itertools.islice(format.blocks(0, fetcher, start), count):
                found.append(repr(block()))
        except DataError as error:
            found.append(str(error))
    return found


def check_every_start(format):
    expected = read(format, 0)
    for start in range(1, len(expected)):
        assert read(format, start, 2) == expected[start : start + 2], start
    return expected


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["jsonl", "text"])
def test_lines(tmp_path, tiny, kind, seed):
    chance = random.Random(seed)
    long = ['{"a": "%s"}' % (letter * chance.randrange(20, 200)) for letter in "aé日"]
    lines = chance.choices(LINES + long[: seed % 4], k=120)
    path = write(tmp_path / "rows", chance, LINES[:1], lines)
    format = open_format(path, None, kind, Options())
    assert read(format, len(check_every_start(format)) + 1) == []


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("delimiter", [",", "\t", "§"])
def test_csv(tmp_path, tiny, delimiter, seed):
    chance = random.Random(seed)
    cells = 3 * PLAIN + QUOTED * (seed % 4 > 0) + chance.sample(ODD, seed % 3)
    cells += ["é" * 70] * (seed % 5 == 0)
    if delimiter == "\t" and seed % 2:
        cells += ['"so" he said', '"open']
    gap = delimiter + " " * (seed % 7 < 2)
    head = [gap.join("abc"), *[gap.join("xyz")] * 70]
    lines = [
        gap.join(chance.choices(cells, k=chance.choice([0, 1, 3, 3, 3, 4]))) for _ in range(99)
    ]
    path = write(tmp_path / "rows.csv", chance, [""] * (seed % 2) + head, lines)
    format = CsvFormat.__new__(CsvFormat)  # Its types would be inferred from rows that are bad.
    base.Format.__init__(
        format, open_format(path, None, "text", Options()).files, Options(delimiter=delimiter)
    )
    format._columns = {"a": None}
    check_every_start(format)


def test_plainly_quoted_rows_are_not_parsed(tmp_path, monkeypatch):
    rows = (f'{n},"line\r\n""{n}"""\r\n\r\n' for n in range(6000))
    (tmp_path / "rows.csv").write_bytes(("\ufeffn,text\r\n" + "".join(rows)).encode())
    format = open_format(tmp_path, None, None, Options())
    parsed, parse = [], Sheet._long_record
    monkeypatch.setattr(Sheet, "_long_record", lambda *given: parsed.append(1) or parse(*given))
    with closing(Fetcher()) as fetcher:
        rows, numbers = next(format.blocks(0, fetcher, 5))()
    assert rows["n"].to_pylist() == list(range(5120, 6000)) and numbers[0] == 2 + 3 * 5120
    assert len(parsed) < 2 * base.ROWS_A_BLOCK


@pytest.mark.parametrize("fault", ["cut off", "long line"])
def test_a_fault_after_the_cursor_comes_where_it_would(tmp_path, fault):
    lines = [f'{{"n": {n * 7919 % 10007}}}\n' for n in range(9000)]
    lines[8000] = " " * 500 + lines[8000]
    data = gzip.compress("".join(lines).encode())
    (tmp_path / "rows.jsonl.gz").write_bytes(data[:-900] if fault == "cut off" else data)
    options = Options(max_record_bytes=100) if fault == "long line" else Options()
    found = check_every_start(open_format(tmp_path, None, None, options))
    assert ("cut off" if fault == "cut off" else "line 8001") in found[-1]
