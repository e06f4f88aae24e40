"""The same files give the same batches, whether they are indexed or streamed."""

import datetime
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.formats.parquet import file
from raydl.runtime.prefetcher import Prefetcher
from raydl.storage import index_cache
from raydl.streams.rows import Rows
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.streams import stream
from tests.helpers.support import REPOSITORY, loader

RECORD = {"n": pa.int64(), "x": pa.float32(), "ids": pa.list_(pa.int32()), "word": pa.string()}


def random_parquet(chance, root, ids):
    def column(kind, nulls=0.0):
        values = chance.integers(0, 100, len(ids))
        return pa.array(values, mask=chance.random(len(ids)) < nulls).cast(kind)

    table = {
        "n": ids,
        "gappy": column(pa.int64(), nulls=0.02),
        "width": column([pa.int8(), pa.int32(), pa.float32()][chance.integers(3)]),
        "at": column(pa.timestamp(["ms", "us"][chance.integers(2)])),
        "word": column(pa.string(), nulls=0.1),
        "ids": [list(range(chance.integers(4))) for _ in ids],
        "inner": pa.StructArray.from_arrays([column(pa.bool_(), nulls=0.02)], ["flag"]),
    }
    names = chance.permutation(list(table))
    folder = root / f"zip={['02134', '2134', '99'][chance.integers(3)]}"
    groups = int(chance.integers(5, 40))
    write_parquet(folder / f"{ids[0]}.parquet", {n: table[n] for n in names}, row_group_size=groups)


def random_tar(chance, root, ids):
    samples = [
        {"cls": n, "txt": str(n), "npy": chance.random(3), "bin": chance.bytes(4)} for n in ids
    ]
    write_tar(root / f"{ids[0]}.tar", samples)


def random_tfrecord(chance, root, ids):
    records = [
        {
            "n": (n, "int"),
            "x": (chance.random(), "float"),
            "ids": (list(range(chance.integers(1, 4))), "int"),
            "word": (str(n).encode(), "byte"),
        }
        for n in ids
    ]
    write_tfrecord(root / f"{ids[0]}.tfrecord", records)


KINDS = {
    "parquet": (random_parquet, sources.Parquet, {}, "n"),
    "tar": (random_tar, sources.WebDataset, {}, "cls"),
    "tfrecord": (random_tfrecord, sources.TFRecord, {"columns": RECORD}, "n"),
}


def by_key(made, key):
    """Each row's fields, with the dtype that each had in its batch."""

    def spelled(value, row):
        if isinstance(value, dict):
            return [(name, spelled(part, row)) for name, part in value.items()]
        own = value[row]
        return (own.dtype, own.shape, own.numpy().tobytes()) if torch.is_tensor(own) else own

    found = [(int(b[key][row]), spelled(b, row)) for b in made for row in range(len(b.valid))]
    assert len(dict(found)) == len(found)
    return dict(found)


def check_alike(root, monkeypatch, kind, seed, per_shard):
    write, indexed, options, key = KINDS[kind]
    chance = np.random.default_rng([seed, per_shard])
    for ids in np.split(np.arange(150), np.sort(chance.choice(149, 3, replace=False)) + 1):
        write(chance, root, ids.tolist())

    deliver = Prefetcher._deliver

    def with_any_steps_a_call(prefetcher, *given):
        prefetcher._group_size.steps = int(chance.integers(1, 9))
        return deliver(prefetcher, *given)

    monkeypatch.setattr(Prefetcher, "_deliver", with_any_steps_a_call)
    source, size = indexed(root, **options), int(chance.integers(2, 12))
    loading = {"collate": None if kind == "tar" else {"ids": collate.List()}}
    if kind == "parquet" and seed % 2:  # With no collator, whole calls travel uncut.
        options = {"columns": [name for name in source[0] if name != "ids"]}
        source, loading = indexed(root, **options), {}
    expected = by_key(loader(source, 150, **loading), key)
    assert sorted(expected) == list(range(150))

    loading["readers"] = raydl.Readers(per_shard=per_shard)
    buffer = int(chance.choice([0, 10, 100]))
    with stream(root, size, loading, shuffle_buffer=buffer, lanes=2, **options) as streamed:
        assert by_key(streamed, key) == expected
    with loader(source, size, sampler=samplers.Blocks(lanes=2), **loading) as made:
        assert by_key(made, key) == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_in_this_process(tmp_path, monkeypatch, kind, seed):
    check_alike(tmp_path, monkeypatch, kind, seed, per_shard=0)


@pytest.mark.parametrize(
    ("kind", "per_shard", "seed"),
    [("parquet", 1, 0), ("parquet", 2, 1), ("tar", 2, 0), ("tfrecord", 1, 0)],
)
def test_through_readers(cluster, tmp_path, monkeypatch, kind, per_shard, seed):
    check_alike(tmp_path, monkeypatch, kind, seed, per_shard)


def values(made, name):
    return [value for batch in made for value in list(batch[name])]


def test_one_late_null_makes_every_batch_float(tmp_path):
    write_parquet(tmp_path / "0.parquet", {"n": range(40)})
    write_parquet(tmp_path / "1.parquet", {"n": [*range(39), None]}, row_group_size=8)
    assert {batch["n"].dtype for batch in stream(tmp_path)} == {torch.float64}
    with pytest.raises(raydl.RaydlError, match="'n' has nulls"):
        list(stream(tmp_path, columns={"n": pa.int64()}))
    filled = sources.batched(lambda rows: pa.table({"n": rows["n"].fill_null(0)}))
    assert {batch["n"].dtype for batch in stream(tmp_path, preprocess=filled)} == {torch.int64}


def test_timestamps_have_one_unit(tmp_path):
    for unit in ("ms", "us"):
        second = pa.array([datetime.datetime(1970, 1, 1, 0, 0, 1)], pa.timestamp(unit))
        write_parquet(tmp_path / f"{unit}.parquet", {"at": second})
    assert values(stream(tmp_path), "at") == [1_000_000] * 2


@pytest.mark.parametrize("codes", [["02134", "2134", "none"], ["02134", "2134"]])
def test_partitions_are_typed_together_and_only_below_the_path(tmp_path, codes):
    for code in codes:
        write_parquet(tmp_path / f"run=7/data/zip={code}/0.parquet", {"n": [1]})
    for made in (stream(tmp_path / "run=7/data"), loader(sources.Parquet(tmp_path / "run=7"), 4)):
        (batch,) = made
        assert list(batch) == ["n", "zip"] and sorted(batch["zip"]) == codes


def test_files_that_disagree_need_a_step_that_reconciles_them(tmp_path):
    write_parquet(tmp_path / "0.parquet", {"n": [1], "extra": [0.5]})
    write_parquet(tmp_path / "1.parquet", {"n": [2]})
    with pytest.raises(raydl.RaydlError, match="1.parquet lacks the column 'extra'"):
        stream(tmp_path)
    assert values(stream(tmp_path, preprocess=lambda row: {"n": row["n"]}), "n") == [1, 2]
    assert values(stream(tmp_path, loading={"transform": T.Select("n")}), "n") == [1, 2]


def test_footers_are_cached_and_typed_columns_spare_them(tmp_path, monkeypatch):
    write_parquet(tmp_path / "0.parquet", {"n": [1, None]})
    monkeypatch.setattr(file.ParquetFile, "footer", None)
    assert values(stream(tmp_path, columns={"n": pa.float32()}), "n")[0] == 1
    with pytest.raises(TypeError):
        stream(tmp_path)
    monkeypatch.undo()
    stream(tmp_path)
    monkeypatch.setattr(file.ParquetFile, "footer", None)
    assert len(sources.Parquet(tmp_path)) == 2
    assert next(iter(stream(tmp_path)))["n"].dtype == torch.float64


def test_a_cached_footer_of_version_1_opens(tmp_path, monkeypatch):
    fixtures = REPOSITORY / "tests/fixtures"
    path, stored = shutil.copy(fixtures / "sample.parquet", tmp_path), tmp_path / "footer.npz"
    shutil.copy(fixtures / "index_v1.parquet.npz", stored)
    os.utime(path, ns=(1, 1))
    monkeypatch.setattr(index_cache, "cache_path", lambda *_: stored)
    monkeypatch.setattr(file.ParquetFile, "footer", None)
    np.testing.assert_equal(sources.Parquet(path).column("n"), [1, np.nan, 3])


@pytest.mark.parametrize("buffer", [0, 8, 64, 100_000])
def test_a_small_shuffle_buffer_copies_no_more_rows(tmp_path, monkeypatch, buffer):
    write_parquet(tmp_path / "0.parquet", {"ids": [[n, n] for n in range(4000)]})
    picked, pick = [], Rows.pick
    monkeypatch.setattr(
        Rows, "pick", lambda rows, at: picked.append(len(rows.ids[at])) or pick(rows, at)
    )
    seen = torch.cat([batch["ids"] for batch in stream(tmp_path, 8, shuffle_buffer=buffer)])
    assert sorted(seen[:, 0].tolist()) == list(range(4000)) and sum(picked) <= 5 * 4000
