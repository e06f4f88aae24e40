"""The tables that the manual's examples speak of, each made by its own library."""

import sys

import datasets
import lance
import pyarrow as pa
import pytest

HAS_DELTA = sys.version_info >= (3, 11)
NEEDS_DELTA = pytest.mark.skipif(not HAS_DELTA, reason="deltalake needs Python 3.11")


def write_examples(place):
    rows = pa.table({"text": ["good", "bad"], "vector": [[0.5], [1.5]], "label": [1, 0]})
    datasets.DatasetDict(train=datasets.Dataset(rows)).save_to_disk(place / "saved")
    lance.write_dataset(rows, place / "vectors.lance")
    if HAS_DELTA:
        import deltalake

        deltalake.write_deltalake(place / "orders", rows)
    (place / "alpaca.json").write_text('[{"instruction": "Count.", "output": "1 2 3"}]')
