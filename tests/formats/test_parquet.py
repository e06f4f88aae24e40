import datetime
import decimal
import math
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from testbed.writers import write_parquet
from tests.helpers.support import loader

NAN, NO_TIME = math.nan, np.iinfo(np.int64).min
NOON = datetime.datetime(1970, 1, 2, 12)


def batches(source, size=3, **options):
    return list(loader(source, size, sampler=samplers.Sequential(), **options))


@pytest.mark.parametrize(
    ("values", "kind", "expected", "dtype"),
    [
        ([1, 2, 3], pa.int8(), [1, 2, 3], torch.int64),
        ([1, 2, None], pa.int32(), [1, 2, NAN], torch.float64),
        ([True, False, True], pa.bool_(), [True, False, True], torch.bool),
        ([True, False, None], pa.bool_(), [1, 0, NAN], torch.float64),
        ([0.5, None, 2], pa.float32(), [0.5, NAN, 2], torch.float32),
        ([decimal.Decimal("1.25"), None, 3], pa.decimal128(9, 2), [1.25, NAN, 3], torch.float64),
        (
            [NOON, None, NOON],
            pa.timestamp("ms", "UTC"),
            [129_600_000, NO_TIME, 129_600_000],
            torch.int64,
        ),
        ([NOON.date()] * 3, pa.date32(), [1] * 3, torch.int64),
        ([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32()), None, torch.int32),
        (
            [[1, 2], [3, None], [5, 6]],
            pa.list_(pa.float32(), 2),
            [[1, 2], [3, NAN], [5, 6]],
            torch.float32,
        ),
        ([[[1], [2]], [[3], [4]], [[5], [6]]], pa.list_(pa.list_(pa.int64())), None, torch.int64),
        (["é", None, ""], pa.string(), None, None),
        (["b", "a", "b"], pa.dictionary(pa.int32(), pa.string()), None, None),
        ([b"\0", b"", None], pa.binary(), None, None),
        ([["a"], [], ["b", "c"]], pa.list_(pa.string()), None, None),
        ([None] * 3, pa.null(), None, None),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_each_type_gives_its_documented_result(tmp_path, values, kind, expected, dtype):
    table = pa.table({"x": pa.array(values, kind)})
    parquet = sources.Parquet(write_parquet(tmp_path / "a.parquet", table, row_group_size=2))
    # Columnar, from memory, and row by row: all must agree, in every batch.
    for source in (parquet, sources.Table(table), list(parquet)):
        column = [batch["x"] for batch in batches(source, 2)]
        if dtype is None:
            assert column[0] + column[1] == values
        else:
            assert {part.dtype for part in column} == {dtype}
            wanted = torch.tensor(expected or values, dtype=dtype)
            torch.testing.assert_close(torch.cat(column), wanted, equal_nan=True, rtol=0, atol=0)


def test_nested_columns(tmp_path):
    tensors = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    table = {
        "user": [{"age": 30, "tags": {"new": True}}, None, {"age": 50, "tags": {"new": False}}],
        "objects": [[{"box": [1.0, 2.0]}], [], [{"box": [3.0, 4.0]}, {"box": [5.0, 6.0]}]],
        "ids": [[1], None, [2, 3]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "map": pa.array([[("a", 1)], [], [("b", 2)]], pa.map_(pa.string(), pa.int64())),
    }
    source = sources.Parquet(write_parquet(tmp_path / "a.parquet", table))
    how = {"objects": collate.List(), "ids": collate.Ragged(), "map": collate.List()}
    (batch,) = batches(source, collate=how)
    assert np.array_equal(batch["user"]["age"], [30, NAN, 50], equal_nan=True)
    assert [len(own) for own in batch["objects"]] == [1, 0, 2]
    assert batch["objects"][2][1]["box"].tolist() == [5, 6]
    assert (batch["ids"].values.tolist(), batch["ids"].offsets.tolist()) == (
        [1, 2, 3],
        [0, 1, 1, 3],
    )
    assert np.array_equal(batch["tensor"], tensors) and batch["map"][2] == [("b", 2)]
    assert source.column("user.age")[2] == 50
    with pytest.raises(ValueError, match=r"sample 1 .*a.parquet.*'ids' has length 0.*Padded"):
        batches(sources.Parquet(tmp_path, ["ids"]))


def test_a_folder_as_spark_and_pandas_leave_it(tmp_path):
    write_parquet(
        tmp_path / "year=2023/city=S%C3%A3o Paulo/a.parquet",
        {"x": pa.array([1], pa.int32()), "y": [None]},
    )
    write_parquet(tmp_path / "year=2024/city=Oslo/b.parquet", {"y": [0.5], "x": [2]})
    write_parquet(tmp_path / "year=2024/city=Oslo/none.parquet", {"other": pa.array([], pa.int8())})
    last = tmp_path / "year=2025/city=__HIVE_DEFAULT_PARTITION__"
    last.mkdir(parents=True)
    pd.DataFrame({"x": [3], "y": [1.5]}, index=["unnamed"]).to_parquet(last / "c.parquet")
    for stray in ("_SUCCESS", ".a.parquet.crc", "README.md", "_temporary/0/a.parquet"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "blank.parquet").touch()
    for build in (sources.Parquet, lambda path: sources.Stream(path, shuffle_buffer=0)):
        with pytest.raises(raydl.RaydlError, match="0 bytes.*blank.parquet"):
            build(tmp_path)
    (tmp_path / "blank.parquet").unlink()
    (batch,) = batches(sources.Parquet(tmp_path))
    assert list(batch) == ["x", "y", "year", "city"] and batch["x"].tolist() == [1, 2, 3]
    assert np.array_equal(batch["y"], [NAN, 0.5, 1.5], equal_nan=True)
    assert (batch["year"].tolist(), batch["city"]) == (
        [2023, 2024, 2025],
        ["São Paulo", "Oslo", None],
    )
    assert sources.Parquet(f"{tmp_path}/*/*/b.parquet", ["year"])[0] == {"year": 2024}


def test_only_the_chosen_columns_are_read(tmp_path):
    table = {"blob": [np.random.default_rng(n).bytes(100_000) for n in range(9)], "label": range(9)}
    path = write_parquet(tmp_path / "a.parquet", table, row_group_size=3)
    with open(path, "r+b") as file:
        for group in range(3):
            file.seek(pq.read_metadata(path).row_group(group).column(0).dictionary_page_offset)
            file.write(b"\xff" * 50)
    assert sources.Parquet(path).column("label").tolist() == list(range(9))
    shard = loader(sources.Parquet(path, ["label"]), 3).iterator()
    assert len(list(shard)) == 3 and 0 < shard.metrics()["bytes_read"] < 5000
    with pytest.raises(raydl.RaydlError, match="a.parquet is damaged in row group 0"):
        batches(sources.Parquet(path))


def test_no_python_runs_for_each_row(tmp_path):
    def lines_run(rows):
        table = {
            "x": np.arange(rows),
            "ids": [[1] * (n % 3) for n in range(rows)],
            "name": ["a"] * rows,
        }
        source = sources.Parquet(write_parquet(tmp_path / f"{rows}.parquet", table))
        steps = [
            T.Cast("float32", "x"),
            T.Lookup(["a"], "name"),
            T.Rename({"x": "y"}),
            T.Select(["y", "ids", "name"]),
        ]
        made = loader(
            source, rows, transform=steps, collate={"ids": collate.Padded()}, meta=["valid"]
        )
        events = []

        def trace(*_):
            events.append(None)
            return trace

        list(made)
        sys.settrace(trace)
        try:
            list(made)
        finally:
            sys.settrace(None)
        return len(events)

    assert lines_run(8000) < lines_run(1000) + 2000


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"y": [1]}, "a.parquet lacks the column 'y'|b.parquet lacks the column 'x'"),
        ({"x": ["one"]}, "b.parquet has .*string in column 'x'.*int64"),
    ],
)
def test_files_that_do_not_match(tmp_path, second, message):
    write_parquet(tmp_path / "a.parquet", {"x": [1]})
    write_parquet(tmp_path / "b.parquet", second)
    with pytest.raises(raydl.RaydlError, match=message):
        sources.Parquet(tmp_path)


def test_nulls_that_no_tensor_can_hold(tmp_path):
    for values in ([[1, None]], [2**60 + 1, None]):
        source = sources.Parquet(write_parquet(tmp_path / "a.parquet", {"ids": values}))
        with pytest.raises(raydl.RaydlError, match="'ids' .*null.*fill_null="):
            batches(source)


def test_damaged_files(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": range(100)})
    whole = path.read_bytes()
    for data, message in [
        (whole[:-20], f"a.parquet is cut off.*offset {len(whole) - 20}"),
        (whole[:-8] + b"\xff\xff\xff\x7fPAR1", "a.parquet is damaged.*claims a footer of"),
        (whole[:-8] + b"\x20\0\0\0PAR1", "a.parquet is damaged in its footer"),
    ]:
        path.write_bytes(data)
        with pytest.raises(raydl.RaydlError, match=message):
            sources.Parquet(path)


def test_scattered_reads_of_large_data_warn_and_stay_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("raydl.runtime.ordering.CHUNK_BYTES_KEPT", 20_000)
    monkeypatch.setattr("raydl.storage.context.CHUNK_BYTES_KEPT", 20_000)
    source = sources.Parquet(
        write_parquet(tmp_path / "a.parquet", {"x": range(20_000)}, row_group_size=1000)
    )
    with pytest.warns(raydl.RaydlWarning, match="Blocks"):
        made = loader(source, 500, sampler=samplers.Shuffled())
    batch = next(iter(made))
    assert batch["x"].equal(batch.indices)
    assert len(made._own._prefetcher.pool._reader.context._chunks) <= 2


def test_a_stream_filters_row_groups_of_several_blocks(tmp_path):
    numbers = np.arange(50_000)
    keys = np.random.default_rng(0).random(50_000)
    keys[8000:17_000] = 1  # A whole block is left out.
    path = write_parquet(tmp_path / "a.parquet", {"n": numbers, "key": keys}, row_group_size=20_000)
    stream = sources.Stream(path, shuffle_buffer=0, columns=["n"], filter=pc.field("key") < 0.7)
    batches = list(loader(stream, 1000))
    assert list(batches[0]) == ["n"]
    found = np.concatenate([batch["n"][batch.valid] for batch in batches])
    np.testing.assert_array_equal(found, numbers[keys < 0.7])
