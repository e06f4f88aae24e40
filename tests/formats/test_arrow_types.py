"""Data tells the Arrow types of its columns, so that sources can be joined in one unit."""

import pyarrow as pa
import pytest

from raydl import sources
from testbed.writers import write_parquet
from tests.helpers.streams import stream


def test_tables():
    table = sources.Table({"at": pa.array([1, 2], pa.timestamp("s")), "id": [1, 2]})
    expected = {"at": pa.timestamp("s"), "id": pa.int64()}
    assert table._data.arrow_types() == expected


def test_typed_columns_of_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"at": 1, "name": "a"}')
    columns = {"at": pa.timestamp("s"), "name": None}
    rows = sources.Stream(tmp_path, shuffle_buffer=0, columns=columns)
    assert rows._data.format.arrow_types() == {"at": pa.timestamp("s")}


@pytest.mark.parametrize(
    ("coarse", "fine"),
    [
        (pa.timestamp("ms"), pa.timestamp("us")),
        (pa.duration("ms"), pa.duration("us")),
        (pa.time32("ms"), pa.time64("us")),
    ],
)
def test_parquet_files_that_differ_in_unit(tmp_path, coarse, fine):
    write_parquet(tmp_path / "a.parquet", {"at": pa.array([1], coarse), "id": [1]})
    write_parquet(tmp_path / "b.parquet", {"at": pa.array([1000], fine), "id": [2]})
    indexed = sources.Parquet(tmp_path, ["at"])
    assert indexed._data.arrow_types() == {"at": fine}
    assert indexed.column("at").tolist() == [1000, 1000]
    assert [batch["at"].tolist() for batch in stream(tmp_path)] == [[1000, 1000]]
