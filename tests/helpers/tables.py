"""The tables that the manual's examples speak of, each made by its own library."""

import datasets
import deltalake
import lance
import pyarrow as pa


def write_examples(place):
    rows = pa.table({"text": ["good", "bad"], "vector": [[0.5], [1.5]], "label": [1, 0]})
    datasets.DatasetDict(train=datasets.Dataset(rows)).save_to_disk(place / "saved")
    lance.write_dataset(rows, place / "vectors.lance")
    deltalake.write_deltalake(place / "orders", rows)
    (place / "alpaca.json").write_text('[{"instruction": "Count.", "output": "1 2 3"}]')
