"""Arrow, Lance and Delta, against their own libraries on the files that their writers make."""

import contextlib
import json
import os
import pickle
import random
import shutil
import struct
import sys
import uuid
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import feather

from raydl import samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, DataError, MissingExtraError, RaydlError
from raydl.storage import index_cache
from testbed import http, s3
from tests.helpers.support import REPOSITORY, encode, loader, photo

COUNT = 12
ROWS = pa.table(
    {
        "id": range(COUNT),
        "text": [None if n == 3 else "é" * n for n in range(COUNT)],
        "tokens": [list(range(n % 4)) for n in range(COUNT)],
        "point": [{"x": n, "y": None if n == 9 else n} for n in range(COUNT)],
        "late": [None if n == COUNT - 1 else n for n in range(COUNT)],
        "kind": [f"a b/{n // 5}" for n in range(COUNT)],
    }
)


def plain(value):
    """A sample as Arrow's `to_pylist` gives it."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if value != value else value


def by_id(rows):
    return sorted(map(plain, rows), key=lambda row: row["id"])


def check(source, expected):
    """Compares all values, read by chunk and at random, in a copy such as a reader gets."""
    source = pickle.loads(pickle.dumps(source))
    rows = expected.to_pylist()
    assert by_id(source) == by_id(rows)
    for sampler in (None, samplers.Shuffled()):
        found = [row for batch in loader(source, 5, sampler=sampler, collate=list) for row in batch]
        assert by_id(found) == by_id(rows)
    assert source.column("id").tolist() == [row["id"] for row in source]


def write_arrow(path, table=ROWS, writer=pa.ipc.new_file, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as opened:
        opened.write_batch(
            pa.record_batch([pa.nulls(0, k) for k in table.schema.types], table.schema)
        )
        opened.write_table(table, 5)
    return path


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd"},
        {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4},
    ],
)
def test_arrow_files_and_streams(tmp_path, writer, options):
    for number, part in enumerate([ROWS[:7], ROWS[:0], ROWS[7:]]):
        write_arrow(tmp_path / f"{number}.arrow", part, writer, **options)
    source = sources.Arrow(tmp_path)
    check(source, ROWS)
    assert source[0]["late"].dtype == source[0]["point"]["y"].dtype == np.float64
    assert source[0]["id"].dtype == source[0]["point"]["x"].dtype == np.int64
    last = loader(source.subset([8]), 1).origins(0, 0)
    assert last == [[(0, str(tmp_path / "2.arrow"), 1)]]


@pytest.mark.parametrize("deltas", [False, True])
def test_arrow_dictionaries_that_change(tmp_path, deltas):
    words = ["a", "b", "c"]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    batches = [
        pa.record_batch({"id": [n], "word": pa.DictionaryArray.from_arrays([n], words[: n + 1])})
        for n in range(3)
    ]
    with pa.ipc.new_stream(tmp_path / "a.arrows", batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    check(sources.Arrow(tmp_path), pa.table({"id": range(3), "word": words}))


@pytest.mark.parametrize("count", [1, 7, 300])
def test_picked_rows_of_nested_types_equal_arrow_s_own(tmp_path, count):
    chance = random.Random(count)

    def draw(kind):
        if chance.random() < 0.15 or pa.types.is_null(kind):
            return None
        if pa.types.is_struct(kind):
            return {field.name: draw(field.type) for field in kind}
        if kind.num_fields:
            length = getattr(kind, "list_size", chance.randrange(11))
            return [draw(kind.value_type) for _ in range(length)]
        if kind in (pa.string(), pa.large_binary()):
            return "é" * chance.randrange(4)
        return chance.random() < 0.5 if kind == pa.bool_() else chance.randrange(100)

    record = pa.struct({"on": pa.bool_(), "none": pa.null(), "words": pa.list_(pa.string())})
    kinds = [pa.int16(), pa.decimal128(5), pa.large_binary(), pa.list_(pa.bool_()), record]
    kinds += [pa.large_list(record), pa.list_(pa.list_(pa.float32(), 3)), pa.timestamp("s")]
    table = pa.table({str(k): pa.array([draw(k) for _ in range(40)], k) for k in kinds})
    write_arrow(tmp_path / "0.arrow", table[:23])
    write_arrow(tmp_path / "1.arrow", table[23:], pa.ipc.new_stream)
    indices = np.array(chance.choices(range(40), k=count))
    with sources.Storage() as storage:
        picked = sources.Arrow(tmp_path).read_rows(indices, table.column_names, storage)
    assert picked.to_pylist() == table.take(indices).to_pylist()


def test_arrow_views_of_strings_and_tensors(tmp_path):
    words = pa.array([["a" * 20, None], []], pa.large_list(pa.string_view()))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(2, 3))
    for name, column in {"a": words, "b": words.flatten(), "c": tensors}.items():
        table = pa.table({"id": [0, 1], "value": column})
        check(sources.Arrow(write_arrow(tmp_path / f"{name}.ipc", table)), table)


def test_remote_feather_resumes_a_local_run(tmp_path):
    coded = ROWS.set_column(5, "kind", ROWS["kind"].dictionary_encode())
    for name, table in {"a.feather": coded, "b.feather": ROWS}.items():
        feather.write_feather(table, tmp_path / name, chunksize=4)
        local = loader(sources.Arrow(tmp_path / name, ["id"]), 4)
        with http.Server(tmp_path) as server:
            check(sources.Arrow(server.url(name)), ROWS)
            remote = loader(sources.Arrow(server.url(name), ["id"]), 4)
            steps = iter(local)
            next(steps)
            remote.load_state_dict(local.state_dict())
            assert [b["id"].tolist() for b in remote] == [b["id"].tolist() for b in steps]


def test_arrow_columns_are_chosen_widened_and_filled(tmp_path):
    write_arrow(tmp_path / "0.arrow", pa.table({"id": pa.array([1], pa.int8()), "other": [0]}))
    write_arrow(tmp_path / "1.arrow", pa.table({"id": [None, 2**60 + 1]}))
    source = sources.Arrow(tmp_path, ["id"], fill_null={"id": -1})
    check(source, pa.table({"id": [1, -1, 2**60 + 1]}))
    with pytest.raises(DataError, match="no column 'other' in .*1.arrow"):
        sources.Arrow(tmp_path)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_cut_or_changed_arrow_file_is_named(tmp_path, writer):
    path = write_arrow(tmp_path / "a.arrow", writer=writer)
    whole = path.read_bytes()
    source = sources.Arrow(path)
    cuts = [whole[:size] for size in (0, 5, 100, len(whole) // 2, len(whole) - 8)]
    for stored in [*cuts, whole[:-8] + b"\0" * 16, b"id,text\n1,a\n"]:
        path.write_bytes(stored)
        with pytest.raises(DataError, match="a.arrow is cut off, or is no Arrow file"):
            sources.Arrow(path)
    with pytest.raises(RaydlError, match="a.arrow has changed"):
        source[0]


@pytest.mark.parametrize("sampler", [None, samplers.Shuffled()])
def test_damaged_offsets_in_an_arrow_file_are_an_error(tmp_path, sampler):
    write_arrow(tmp_path / "0.arrow", pa.table({"text": ["fine"]}))
    path = write_arrow(tmp_path / "1.arrow", pa.table({"text": ["abc", "de", "f"]}))
    offsets = struct.pack("<4i", 0, 3, 5, 6)
    path.write_bytes(path.read_bytes().replace(offsets, struct.pack("<4i", 0, 3, 1 << 30, 6)))
    with pytest.raises(RaydlError, match="1.arrow is damaged"):
        list(loader(sources.Arrow(tmp_path), 4, sampler=sampler))


def test_a_saved_dataset_with_splits_classes_images_and_sound(tmp_path):
    datasets = pytest.importorskip("datasets")
    images = [encode(photo(8, 8, n)) for n in range(4)]
    embedded = [{"bytes": image, "path": None} for image in images]
    features = datasets.Features(
        id=datasets.Value("int64"),
        image=datasets.Image(),
        audio=datasets.Audio(decode=False),
        label=datasets.ClassLabel(names=["cat", "dog"]),
        grid=datasets.Array2D((1, 2), "int32"),
    )
    columns = {"id": range(4), "image": embedded, "audio": embedded, "label": [0, 1, 1, 0]}
    table = pa.table({**columns, "grid": [[[n, 1]] for n in range(4)]})
    whole = datasets.Dataset(table).cast(features)
    parts = datasets.DatasetDict(train=whole, train_extra=whole.take(1), validation=whole.take(2))
    parts.save_to_disk(tmp_path, num_shards={"train": 2})
    for leftover in ("cache-0123456789abcdef.arrow", "data-00000-of-00001.arrow"):
        write_arrow(tmp_path / "train" / leftover)

    source = sources.Arrow(tmp_path, split="train")
    as_bytes = table.set_column(1, "image", [images]).set_column(2, "audio", [images])
    check(source, as_bytes)
    assert source.classes == ["cat", "dog"]
    assert next(iter(loader(source, 4, transform=T.Decode())))["image"].shape == (4, 3, 8, 8)
    counts = [len(sources.Arrow(tmp_path, split=split)) for split in ("val", "all")]
    assert [*counts, len(sources.Arrow(tmp_path / "train"))] == [2, 7, 4]
    for split, message in {None: "holds the splits", "test": "no split 'test'"}.items():
        with pytest.raises(ArgumentError, match=message):
            sources.Arrow(tmp_path, split=split)
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match="lacks 'data-00001-of-00002.arrow'"):
        sources.Arrow(tmp_path, split="train")


@pytest.fixture
def lance():
    return pytest.importorskip("lance")


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


@pytest.mark.parametrize("file_version", ["2.0", "2.1", "stable"])
def test_lance_with_deleted_rows(tmp_path, lance, file_version):
    table = lance.write_dataset(
        ROWS, tmp_path, max_rows_per_file=4, data_storage_version=file_version
    )
    pinned = sources.Lance(tmp_path)
    table.delete("id = 1 or (id >= 4 and id < 8)")
    check(pinned, ROWS)
    check(sources.Lance(tmp_path), table.to_table())
    assert len(sources.Lance(tmp_path)) == 7
    assert pinned[0]["late"].dtype == pinned[0]["point"]["y"].dtype == np.float64
    assert sources.Lance(tmp_path, ["late"], fill_null={"late": -1})[-1] == {"late": -1}


def test_lance_chunks_within_a_fragment_and_blobs(tmp_path, lance, monkeypatch):
    monkeypatch.setattr("raydl.sources.lance._MOST_ROWS_A_CHUNK", 3)
    contents = [b"x" * n for n in range(1, COUNT + 1)]
    schema = pa.schema([("id", pa.int64()), lance.blob_field("clip")])
    stored = pa.table([range(COUNT), lance.blob_array(contents)], schema=schema)
    lance.write_dataset(stored, tmp_path).delete("id = 1")
    expected = pa.table({"id": range(COUNT), "clip": contents}).filter(pc.field("id") != 1)
    check(sources.Lance(tmp_path), expected)
    check(sources.Lance(tmp_path, ["id"]), expected.select(["id"]))


def write_table(kind, path, rows, **options):
    if kind is sources.Lance:
        pytest.importorskip("lance").write_dataset(rows, path, **options)
    else:
        pytest.importorskip("deltalake").write_deltalake(path, rows, **options)


@pytest.mark.parametrize("kind", [sources.Lance, sources.Delta])
def test_a_state_holds_for_one_version_wherever_it_lies(tmp_path, kind):
    write_table(kind, tmp_path / "a", ROWS)
    source = kind(tmp_path / "a", ["id"])
    first = loader(source, 4)
    steps = iter(first)
    next(steps)
    state = first.state_dict()
    rest = [batch["id"].tolist() for batch in steps]
    moved = shutil.copytree(tmp_path / "a", tmp_path / "bucket/b")
    write_table(kind, moved, ROWS[::-1], mode="overwrite")
    with pytest.raises(RaydlError, match=f"version={source.version}"):
        loader(kind(moved, ["id"]), 4).load_state_dict(state)
    with pytest.raises(DataError, match="version 7"):
        kind(moved, version=7)

    with s3.serve(tmp_path) as port, contextlib.closing(s3.Proxy(port)) as proxy:
        storage = {
            "aws_endpoint": f"http://127.0.0.1:{port}",
            "aws_access_key_id": s3.ACCESS_KEY,
            "aws_secret_access_key": s3.SECRET_KEY,
            "aws_region": "us-east-1",
            "allow_http": "true",
        }
        options = {"version": source.version, "storage_options": storage}
        if kind is sources.Delta:  # Its library refuses the status that rclone gives for a range.
            options["filesystem"] = proxy.filesystem()
        remote = kind("s3://bucket/b", ["id"], **options)
        with contextlib.closing(loader(pickle.loads(pickle.dumps(remote)), 4)) as resumed:
            resumed.load_state_dict(state)
            assert [batch["id"].tolist() for batch in resumed] == rest


@pytest.mark.parametrize(
    ("kind", "module"), [(sources.Lance, "lance"), (sources.Delta, "deltalake")]
)
def test_a_cut_file_of_a_table_or_a_missing_library_is_named(tmp_path, kind, module, monkeypatch):
    write_table(kind, tmp_path, ROWS)
    (path,) = [*tmp_path.glob("data/*"), *tmp_path.glob("*.parquet")]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{path.name} is cut off"):
        kind(tmp_path)
    path.unlink()
    with pytest.raises(DataError, match=path.name):
        kind(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"raydl\[{kind.__name__.lower()}\]"):
        kind(tmp_path)


def as_delta_reads(deltalake, path):
    table = pa.table(deltalake.DeltaTable(path).scan().read_all())
    return pa.Table.from_pylist(table.to_pylist())  # Arrow cannot filter its views of strings.


def test_delta_with_partitions_deletes_and_a_new_column(tmp_path, deltalake):
    deltalake.write_deltalake(tmp_path, ROWS, partition_by=["kind", "late"])
    pinned = sources.Delta(tmp_path)
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    more = ROWS[:1].set_column(0, "id", [[50]]).append_column("added", [[1]])
    deltalake.write_deltalake(tmp_path, more, mode="append", schema_mode="merge")
    check(pinned, ROWS)
    expected = as_delta_reads(deltalake, tmp_path)
    source = sources.Delta(tmp_path)
    check(source, expected)
    assert list(source[0]) == expected.column_names and source[-1]["added"].dtype == np.float64
    for wanted in (pc.field("kind") == "a b/0", pc.field("added").is_null()):
        check(sources.Delta(tmp_path, filter=wanted), expected.filter(wanted))


def test_delta_s_own_client_reads_the_files_if_it_has_settings(tmp_path, deltalake, monkeypatch):
    deltalake.write_deltalake(tmp_path, ROWS, partition_by=["kind"])
    monkeypatch.setattr("raydl.sources.delta.absolute_uri", str)  # So that it counts as remote.
    check(sources.Delta(tmp_path.as_uri(), storage_options={"timeout": "9s"}), ROWS)


def mark_as_deleted(table, rows):
    """Commits a deletion vector as Spark does. `deltalake` reads those, but writes none."""
    log = (table / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    (added,) = [action["add"] for action in map(json.loads, log) if "add" in action]
    roaring = struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *rows)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    framed = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(framed)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(rows)}
    actions = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    ]
    (table / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_delta_with_a_deletion_vector(tmp_path, deltalake):
    path = tmp_path / "a table"
    deltalake.write_deltalake(
        path,
        ROWS.append_column("part", [["5% a/b"] * COUNT]),
        partition_by=["part"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=4),
    )
    mark_as_deleted(path, [1, 4, 5, 6, 7, 9])
    source = sources.Delta(path)
    check(source, as_delta_reads(deltalake, path))
    assert source.column("id").tolist() == [0, 2, 3, 8, 10, 11]
    assert sources.Delta(path, filter=pc.field("id") > 2).column("id").tolist() == [3, 8, 10, 11]
    assert loader(source.subset([4]), 1).origins(0, 0)[0][0].row == 10
    next(path.glob("deletion_vector*")).unlink()
    with pytest.raises(DataError, match="which rows .* are deleted"):
        sources.Delta(path)


def test_delta_with_mapped_columns(tmp_path, deltalake):
    mapped = {"configuration": {"delta.columnMapping.mode": "name"}}
    flat = ROWS.drop_columns("point")
    deltalake.write_deltalake(tmp_path / "flat", flat, partition_by=["kind"], **mapped)
    check(sources.Delta(tmp_path / "flat"), flat)
    check(sources.Delta(tmp_path / "flat", filter=pc.field("id") > 8), flat[9:])
    deltalake.write_deltalake(tmp_path / "nested", ROWS, **mapped)
    with pytest.raises(DataError, match="maps the fields of records"):
        sources.Delta(tmp_path / "nested")


def test_a_stored_arrow_index_of_version_1_is_read(tmp_path, monkeypatch):
    stored = shutil.copytree(REPOSITORY / "tests/fixtures/arrow_index_v1", tmp_path / "stored")
    os.utime(stored / "sample.arrow", ns=(1, 1))
    monkeypatch.setattr(index_cache, "cache_path", lambda *_: stored / "index.npz")
    monkeypatch.setattr(index_cache, "RangeFile", None)  # Scanning would fail.
    source = sources.Arrow(stored / "sample.arrow")
    np.testing.assert_equal(source.column("n"), [1, np.nan, 3])
    assert source[2] == {"n": 3, "word": "c"}
