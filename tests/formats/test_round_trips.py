"""Random tables, written by each format's usual writer, come back equal or are refused by name."""

import csv
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.support import loader

PIECES = ["a", "word", " ", ",", ";", "|", "\t", '"', "'", "\n", "\r\n", "é", "1", "0.5", "\\"]
VALUES = {
    "small": lambda chance: chance.randint(-999, 999),
    "large": lambda chance: chance.randint(-(2**63), 2**63 - 1),
    "unsigned": lambda chance: chance.choice([2**64 - 1 - chance.randrange(99), 3]),
    "float": lambda chance: chance.uniform(-1, 1) * 10 ** chance.randint(-9, 9),
    "bool": lambda chance: chance.random() < 0.5,
    "text": lambda chance: "x".join(chance.choices(PIECES, k=chance.randint(2, 5))),
    "list": lambda chance: [chance.randint(0, 2**62) for _ in range(chance.randint(1, 3))],
}


def random_rows(chance, kinds, gaps):
    kinds = {f"c{n}": chance.choice(kinds) for n in range(chance.randint(1, 4))}
    rates = {name: chance.choice([0, 0, gaps]) * (kind != "list") for name, kind in kinds.items()}
    return kinds, [
        {
            name: None if number and chance.random() < rates[name] else VALUES[kind](chance)
            for name, kind in kinds.items()
        }
        for number in range(chance.randint(2, 12))
    ]


def as_parquet(chance, path):
    kinds, rows = random_rows(chance, list(VALUES), 0.3)
    types = {name: pa.uint64() for name, kind in kinds.items() if kind == "unsigned"}
    table = {name: pa.array([row[name] for row in rows], types.get(name)) for name in kinds}
    write_parquet(path, table, row_group_size=chance.randint(1, 5))
    return rows, [lambda: sources.Parquet(path), lambda: sources.Table(pa.table(table))], {}


def as_jsonl(chance, path):
    _, rows = random_rows(chance, list(VALUES), 0.3)
    ascii = chance.random() < 0.5
    path.write_bytes("".join(json.dumps(r, ensure_ascii=ascii) + "\n" for r in rows).encode())
    return rows, [], {}


def as_csv(chance, path):
    kinds, rows = random_rows(chance, ["small", "large", "float", "text"], 0.3)
    rows = [{"n": number, **row} for number, row in enumerate(rows)]
    dialect = {"delimiter": chance.choice(",;\t|"), "quoting": chance.choice([0, 1, 2])}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["n", *kinds], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    for row in rows:  # CSV has one spelling for a null and an empty string.
        row.update({name: row[name] or "" for name, kind in kinds.items() if kind == "text"})
    large = {name: pa.int64() if kind == "large" else None for name, kind in kinds.items()}
    return rows, [], {"columns": {"n": None, **large}}


def as_tar(chance, path):
    _, rows = random_rows(chance, list(VALUES), 0.3)
    rows = [
        {"json": row, "txt": VALUES["text"](chance), "cls": VALUES["large"](chance)} for row in rows
    ]
    write_tar(path, rows)
    return rows, [lambda: sources.WebDataset(path)], {}


def as_tfrecord(chance, path):
    kinds, rows = random_rows(chance, ["small", "large", "text", "list"], 0)
    features = [
        {n: (v.encode(), "byte") if isinstance(v, str) else (v, "int") for n, v in row.items()}
        for row in rows
    ]
    write_tfrecord(path, features)
    types = {"text": pa.string(), "list": pa.list_(pa.int64())}
    columns = {name: types.get(kind, pa.int64()) for name, kind in kinds.items()}
    return rows, [lambda: sources.TFRecord(path, columns)], {"columns": columns}


def plain(value):
    """As Python values, among which an integer equals only the float that is exactly it."""
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    return None if value != value else value


def leaves(row):
    for name, value in row.items():
        yield from leaves(value) if isinstance(value, dict) else [(name, value)]


def rows_of(source, lists):
    order = {} if isinstance(source, sources.Stream) else {"sampler": samplers.Sequential()}
    made = loader(source, 4, collate=dict.fromkeys(lists, collate.List()) or None, **order)
    return [plain(row) for row in made.iterator().iter_rows()]


@pytest.mark.parametrize("write", [as_parquet, as_jsonl, as_csv, as_tar, as_tfrecord])
def test_equal_or_refused_by_name(tmp_path, write):
    equal = 0
    for seed in range(30):
        path = tmp_path / f"{seed}.{write.__name__[3:]}"
        rows, builds, options = write(random.Random(seed), path)
        within = "json." * (write is as_tar)
        lists = [within + name for name, value in leaves(rows[0]) if isinstance(value, list)]
        gaps = {name for row in rows for name, value in leaves(row) if value is None}
        for build in (*builds, lambda: sources.Stream(path, shuffle_buffer=0, **options)):  # noqa: B023
            try:
                found = rows_of(build(), lists)
            except raydl.RaydlError as error:  # Only a gap can leave a column without a dtype.
                assert any(f"{name}'" in str(error) for name in gaps), (seed, error)
            else:
                assert found == rows, seed
                equal += 1
    assert equal >= 20 * (len(builds) + 1)
