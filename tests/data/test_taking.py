"""Finding and taking a table's rows, against plain NumPy and Arrow."""

import numpy as np
import pyarrow as pa
import pytest

from raydl.core.buffers import BufferPool
from raydl.data import arrow
from raydl.data.chunks import chunk_of


@pytest.mark.parametrize("seed", range(20))
def test_each_index_finds_its_chunk(seed):
    chance = np.random.default_rng(seed)
    sizes = chance.choice([0, 1, 7, 300], chance.integers(1, 30))
    ends = np.cumsum([*sizes, 1])
    scattered = chance.integers(ends[-1], size=500)
    for indices in (scattered, np.sort(scattered), np.sort(scattered)[::-1], scattered[:0]):
        expected = np.searchsorted(ends, indices, side="right")
        np.testing.assert_array_equal(chunk_of(ends, indices), expected)


def test_taking_rows_gives_arrow_s_values():
    numbers = np.arange(300)
    whole = pa.table(
        {
            "text": numbers.astype(str),
            "plain": numbers.astype(np.int16),
            "gaps": pa.array(numbers / 2, mask=numbers == 250),
            "pairs": pa.FixedSizeListArray.from_arrays(np.arange(600.0), 2),
        }
    )
    in_chunks = pa.concat_tables(whole.slice(start, 100) for start in (0, 100, 200))
    rows = np.append(np.random.default_rng(0).integers(300, size=80), 250)
    found = arrow.take(in_chunks, rows, arrow.Nulls(), BufferPool(0)).fields
    assert list(found) == whole.column_names
    assert found["text"].values == whole["text"].take(rows).to_pylist()
    np.testing.assert_array_equal(found["plain"], rows.astype(np.int16), strict=True)
    np.testing.assert_array_equal(found["gaps"], whole["gaps"].take(rows))
    assert found["pairs"].tolist() == whole["pairs"].take(rows).to_pylist()
