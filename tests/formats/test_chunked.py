"""Rows that are picked from chunks, however they lie in them."""

import numpy as np
import pyarrow as pa
import pytest

import raydl
from raydl import samplers, sources
from raydl.data import arrow
from raydl.data.chunks import chunk_of
from raydl.runtime.pools.base import LocalPool
from testbed.writers import write_parquet
from tests.helpers.support import loader


@pytest.mark.parametrize(
    "sizes", [[1], [50] * 9, [900, 1, 1, 0, 900], [64, 64, 1], [999, 700, 801]]
)
def test_the_chunk_of_each_index(sizes):
    expected = np.tile(np.repeat(np.arange(len(sizes)), sizes), 40)
    assert np.array_equal(chunk_of(np.cumsum(sizes), np.tile(np.arange(sum(sizes)), 40)), expected)


def test_picking_is_taking():
    files = [{"bytes": b"a", "path": "a"}, None, {"bytes": None, "path": "c"}, {"bytes": b"d"}]
    table = pa.table(
        {"file": files, "raw": [b"", b"b", None, b"d"], "ids": [[1], [], None, [2, 3]]}
    )
    table, rows = pa.concat_tables([table[1:], table]), np.array([6, 0, 1, 3, 3, 2])
    expected = arrow.to_columns(table.take(rows), arrow.Nulls())
    assert repr(arrow.pick(table, rows, arrow.Nulls()).rows()) == repr(expected.rows())


@pytest.mark.parametrize("width", [1, 9000])
@pytest.mark.parametrize("buffer", [1, 60, 600])
def test_rows_follow_their_indices(tmp_path, width, buffer):
    table = {"n": range(600), "raw": [bytes([n % 251]) * width for n in range(600)]}
    source = sources.Parquet(write_parquet(tmp_path / "0.parquet", table, row_group_size=70))
    for batch in loader(source, 6, sampler=samplers.Blocks(shuffle_buffer=buffer, lanes=2)):
        assert batch["n"].equal(batch.indices)
        assert batch["raw"] == [table["raw"][n] for n in batch.indices]


@pytest.fixture
def calls(monkeypatch):
    """The steps of each call to the reader in this process."""
    steps, send = [], LocalPool.send

    def spy(pool, reader, request):
        steps.append(len(request.rows.steps))
        return send(pool, reader, request)

    monkeypatch.setattr(LocalPool, "send", spy)
    return steps


def test_in_this_process_only_plain_columns_are_read_in_groups(calls):
    assert len(list(loader(range(200), 2))) == len(calls) == 100
    calls.clear()
    batches = list(loader(sources.Table({"n": np.arange(200)}), 2).iterator().iter_batches())
    assert max(calls) > 1 and all(batch["n"].flags.writeable for batch in batches)
    assert all(batch["n"].base is None for batch in batches[3:])  # None keeps its group alive.


def test_in_a_group_the_steps_before_an_error_still_arrive(tmp_path, calls):
    for number in range(2):
        write_parquet(tmp_path / f"{number}.parquet", {"n": range(100)})
    made = loader(sources.Parquet(tmp_path), 2, sampler=samplers.Sequential())
    (tmp_path / "1.parquet").unlink()
    steps = []
    with pytest.raises(raydl.RaydlError, match=r"1\.parquet does not exist"):
        steps.extend(batch.step for batch in made)
    assert steps == list(range(50)) and max(calls) > 1
