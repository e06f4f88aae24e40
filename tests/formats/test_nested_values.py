"""Records and lists inside rows arrive as they were written."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from testbed.writers import write_parquet
from tests.helpers.streams import stream
from tests.helpers.support import loader

PARQUET = {
    "indexed": sources.Parquet,
    "stream": lambda path: sources.Stream(path, shuffle_buffer=0),
    "table": lambda path: sources.Table(pq.read_table(path)),
}
every_way = pytest.mark.parametrize("parquet", PARQUET.values(), ids=PARQUET)
UNCHANGED = {
    "identity": lambda rows: rows,
    "filter": lambda rows: rows.filter(pc.field("n") >= 0),
    "dict": lambda rows: rows.to_pydict(),
    "arrays": lambda rows: dict(zip(rows.column_names, rows.columns, strict=True)),
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_text(rows):
    """JSON text tells 1 from 1.0 and from true, and shows the order of keys."""
    return [json.dumps(row) for row in rows]


def random_json(chance, depth):
    kind = chance.choice(["scalar", "list", "record", "record"] if depth else ["scalar"])
    if kind == "list":
        return [random_json(chance, depth - 1) for _ in range(chance.randrange(3))]
    if kind == "record":
        names = chance.sample("abc", chance.randrange(3))
        return {name: random_json(chance, depth - 1) for name in names}
    return chance.choice([1, 2.5, True, None, "é", 2**70, 3.0])


def chats(count):
    def chat(n):
        arguments = [{"x": 1}, {"x": 2.5, "city": "P"}, {}][n % 3]
        call = {"role": "assistant", "tool_calls": [{"name": "f", "args": arguments}]}
        return [{"role": "user", "content": "hi"}, call][: 1 + n % 2]

    return [{"n": n, "messages": chat(n)} for n in range(count)]


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def kept_whole(source, name, size):
    order = {} if isinstance(source, sources.Stream) else {"sampler": samplers.Sequential()}
    batches = loader(source, size, collate=collate.List(), **order)
    return [plain(value) for batch in batches for value in batch[name]]


@pytest.mark.parametrize("function", UNCHANGED.values(), ids=UNCHANGED)
def test_json_passes_a_batched_function_unchanged(tmp_path, function):
    chance = random.Random(0)
    cases = [
        chats(64),
        [{"n": 0, "args": {"x": 1}}, {"n": 1, "args": {"x": 2.5, "city": "P"}}],
        [{"n": 0, "args": {"x": 1, "y": [2]}}, {"n": 1, "args": None}],
        [{"n": 0, "args": {"x": 1, "y": 2}}, {"n": 1, "args": {"y": 2, "x": 1}}],
    ]
    for _ in range(40):
        cases.append([{"n": n, "args": {"a": random_json(chance, 3)}} for n in range(2)])
    for rows in cases:
        path = write_rows(tmp_path / "a.jsonl", rows)
        preprocess = [sources.batched(function), lambda row: {**row, "n": int(row["n"])}]
        made = stream(path, 64, {"collate": as_text}, preprocess=preprocess)
        assert list(made) == [as_text(rows)]


@pytest.mark.parametrize("read", [pa.Array.to_pylist, lambda column: list(column.to_pandas())])
def test_a_batched_function_reads_json_as_written(tmp_path, read):
    path = write_rows(tmp_path / "a.jsonl", chats(6))
    render = sources.batched(lambda rows: {"text": as_text(read(rows["messages"]))})
    (batch,) = stream(path, 6, preprocess=render)
    assert batch["text"] == as_text(row["messages"] for row in chats(6))


def test_arrow_computes_on_even_records_and_names_uneven_ones(tmp_path):
    first_field = sources.batched(lambda rows: {"x": pc.struct_field(rows["args"], "x")})
    path = write_rows(tmp_path / "a.jsonl", [{"args": {"x": 1}}, {"args": {"x": 2}}])
    assert next(iter(stream(path, preprocess=first_field)))["x"].tolist() == [1, 2]
    write_rows(path, [{"args": {"x": 1}}, {"args": {"x": 2.5, "city": "P"}}])
    with pytest.raises(raydl.RaydlError, match="'args' differ.*without sources.batched"):
        list(stream(path, preprocess=first_field))


@pytest.mark.parametrize("values", [[{"x": b"1"}, {"y": 2}], [{1: "a"}, {2: "b"}]])
def test_uneven_records_that_are_not_json_are_refused(tmp_path, values):
    path = write_rows(tmp_path / "a.jsonl", [{"n": 0}, {"n": 1}])
    with pytest.raises(raydl.RaydlError, match="'args'.*without sources.batched"):
        list(stream(path, preprocess=sources.batched(lambda _: {"args": values})))


@pytest.mark.parametrize("wrap", [dict, pd.DataFrame])
def test_a_table_keeps_chats_as_written(wrap):
    messages = [row["messages"] for row in chats(6)]
    table = sources.Table(wrap({"messages": messages, "at": [{"x": 1}, {"x": 2.5}] * 3}))
    assert as_text(row["messages"] for row in table) == as_text(messages)
    assert table.column("at.x").tolist() == [1, 2.5] * 3


def test_a_table_of_chats_has_the_state_of_its_arrow_table():
    data = {"messages": [[{"role": "user"}], [{"role": "tool", "n": 1}]] * 3}
    states = [loader(sources.Table(each), 2).state_dict() for each in (data, pa.table(data))]
    assert states[0] == states[1]


@every_way
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "values",
    [
        [[{"role": "user", "tool_calls": None}] * count for count in (2, 1, 3)],
        [[{"a": {"path": None, "n": 1}}] * count for count in (2, 0, 3)],
        [[{"calls": None}, {"calls": [{"id": 1}]}], [{"calls": []}], [None, {"calls": None}]],
        [[{"ids": None, "x": 0.5}], [{"ids": [1, 2], "x": None}] * 2, [{"ids": [], "x": 1.0}]],
        [[[1, 2], [3]], [[4], [5], [6, 7]], [[8]]],
        [[None, None], [], [None]],
    ],
    ids=range(6),
)
def test_parquet_lists_are_kept_whole(tmp_path, parquet, values, size):
    path = write_parquet(tmp_path / "a.parquet", {"items": values}, row_group_size=2)
    assert pq.read_table(path)["items"].to_pylist() == values
    assert kept_whole(parquet(path), "items", size) == values


@every_way
def test_null_lists_inside_a_struct_column(tmp_path, parquet):
    values = [{"calls": None, "no": None}, {"calls": [{"id": 1, "path": None}] * 2, "no": None}]
    path = write_parquet(tmp_path / "a.parquet", {"meta": values * 2})
    (batch,) = loader(parquet(path), 4, collate=collate.List())
    assert sorted(plain(batch["meta"]["calls"]), key=len) == [[], []] + [values[1]["calls"]] * 2


@pytest.mark.parametrize("way", ["indexed", "stream"])
def test_a_field_that_is_null_throughout_one_file(tmp_path, way):
    first = [[{"n": 1, "calls": None, "path": None}] * 3, []]
    second = [[{"n": 2, "calls": ["f"], "path": None}] * 2]
    write_parquet(tmp_path / "0.parquet", {"items": first})
    write_parquet(tmp_path / "1.parquet", {"items": second})
    found = kept_whole(PARQUET[way](tmp_path), "items", 3)
    assert sorted(found, key=len) == sorted(first + second, key=len)


@every_way
def test_an_empty_list_of_records_or_strings_is_no_tensor(tmp_path, parquet):
    values = [[{"calls": [], "tags": []}], [], [{"calls": [{"id": "a"}], "tags": ["b"]}]]
    path = write_parquet(tmp_path / "a.parquet", {"items": values})
    (batch,) = loader(parquet(path), 3, collate=collate.List())
    assert sorted(as_text(batch["items"])) == sorted(as_text(values))


def test_embedded_files_without_paths(tmp_path):
    files = [[{"bytes": b"a", "path": None}] * count for count in (3, 1)]
    path = write_parquet(tmp_path / "a.parquet", {"images": files})
    assert kept_whole(sources.Parquet(path), "images", 2) == [[b"a"] * 3, [b"a"]]


def test_decimals_become_the_nearest_floats():
    texts = ["0.07", "1234567.89", "-19.99", "0.57"]
    table = sources.Table({"price": pa.array(texts).cast(pa.decimal128(20, 2))})
    assert table.column("price").tolist() == list(map(float, texts))


def test_chats_reach_the_loop_through_a_reader(cluster, tmp_path):
    rows = chats(6)
    rows[4]["tools"] = [{"name": "f"}]
    columns = {name: [row.get(name) for row in rows] for name in ("messages", "tools")}
    path = write_rows(tmp_path / "a.jsonl", rows)
    keep = sources.batched(UNCHANGED["filter"])
    for source, order in [
        (sources.Stream(path, shuffle_buffer=0, preprocess=keep), {}),
        (sources.Table(columns), {"sampler": samplers.Sequential()}),
    ]:
        readers = raydl.Readers(per_shard=2)
        with loader(source, 2, collate=collate.List(), readers=readers, **order) as made:
            batches = list(made)
        found = [plain(value) for batch in batches for value in batch["messages"]]
        assert as_text(found) == as_text(columns["messages"])
        assert [tools or None for batch in batches for tools in batch["tools"]] == columns["tools"]
