"""The same images and labels in every format, written by other projects' code."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tfrecord
import webdataset

TFRECORD_COLUMNS = {"image": pa.binary(), "label": pa.int64()}


def write_tar(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"{number:06}", **sample})
    return path


def write_tfrecord(path, records, sequences=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = tfrecord.TFRecordWriter(str(path))
    for number, record in enumerate(records):
        writer.write(record, sequences and sequences[number])
    writer.close()
    return path


def write_parquet(path, table, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def write_all(root, samples, files=2, rows_a_group=2):
    """Dicts of "image" and "label", into root/tar, root/tfrecord and root/parquet."""
    each = -(-len(samples) // files)
    for number in range(files):
        part = samples[number * each : (number + 1) * each]
        write_tar(
            root / f"tar/{number:03}.tar", [{"jpg": s["image"], "cls": s["label"]} for s in part]
        )
        records = [{"image": (s["image"], "byte"), "label": (s["label"], "int")} for s in part]
        write_tfrecord(root / f"tfrecord/{number:03}.tfrecord", records)
        images = [{"bytes": sample["image"], "path": None} for sample in part]
        table = {"image": images, "label": [sample["label"] for sample in part]}
        write_parquet(root / f"parquet/{number:03}.parquet", table, row_group_size=rows_a_group)
    return root
