"""Formats that raydl does not know, written on its public names alone."""

import contextlib
import gc
import json
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import orc

import raydl
from raydl import samplers, sources
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, SampleError
from testbed import http
from tests.helpers.support import check_resumes_anywhere, eventually, global_batches, loader, shards

STRIPE_ROWS = 50


class Orc(sources.ChunkedTable):
    scans = 0

    def __init__(self, paths, columns=None, split=None, **options):
        files = self.list_files(paths, ".orc", split=split)
        indexes = self.index_files(files, self.scan, cache="1")
        schemas = [pa.ipc.read_schema(pa.py_buffer(each["schema"])) for each in indexes]
        layout = sources.ChunkLayout([each["rows"] for each in indexes], files)
        super().__init__(layout, schemas, columns, **options)

    @staticmethod
    def scan(file, storage):
        Orc.scans += 1
        stored = orc.ORCFile(storage.open(file))
        rows = [
            stored.read_stripe(n, stored.schema.names[:1]).num_rows for n in range(stored.nstripes)
        ]
        return {"rows": rows, "schema": np.frombuffer(stored.schema.serialize(), np.uint8)}

    def read_chunk(self, chunk, fields, storage):
        return orc.ORCFile(storage.open(chunk.file)).read_stripe(chunk.number, fields)


class JsonLines(sources.Chunked):
    """Its chunks are runs of 8 lines, and only the wanted lines are parsed."""

    def __init__(self, paths, **layout):
        self.files = self.list_files(paths, ".jsonl")
        self.offsets = [each["offsets"] for each in self.index_files(self.files, self.scan)]
        counts = [len(offsets) - 1 for offsets in self.offsets]
        chunks = [np.diff(np.arange(0, count, 8), append=count) for count in counts]
        super().__init__(sources.ChunkLayout(chunks, self.files, **layout), ["n", "words"])
        self.calls = []

    @staticmethod
    def scan(file, storage):
        return {"offsets": np.cumsum([0, *map(len, storage.read(file).splitlines(keepends=True))])}

    def read_chunk(self, chunk, fields, storage):
        self.calls.append(("chunk", threading.current_thread() is threading.main_thread()))
        return self.lines(chunk.part, chunk.rows.start, chunk.rows.stop, storage)

    def read_rows(self, indices, fields, storage):
        self.calls.append(("rows", True))
        places = zip(*self.locate(indices), strict=True)
        return [self.lines(file, row, row + 1, storage)[0] for file, row in places]

    def lines(self, file, first, last, storage):
        start, stop = self.offsets[file][[first, last]].tolist()
        return storage.read(self.files[file], start, stop - start).splitlines()

    def decode(self, records, fields):
        return [{name: row[name] for name in fields} for row in map(json.loads, records)]


class Given(sources.Chunked):
    def __init__(self, result, chunks=([2],), **layout):
        self.result = result
        super().__init__(sources.ChunkLayout(chunks, **layout), ["n"])

    def read_chunk(self, chunk, fields, storage):
        return self.result()


def write_orc(path, start, stop, **more):
    table = pa.table({"n": pa.array(range(start, stop), pa.int64()), **more})
    # The writer ends a stripe by the size of its dictionary.
    table = table.append_column("note", pa.array(map(str, range(start, stop)), pa.string()))
    path.parent.mkdir(exist_ok=True)
    orc.write_table(
        table, path, batch_size=STRIPE_ROWS, stripe_size=1, dictionary_key_size_threshold=1
    )


@pytest.fixture
def stripes(tmp_path):
    """250 rows. Only the very last has a null."""
    write_orc(tmp_path / "orc/train-0.orc", 0, 120, age=[7] * 120)
    write_orc(tmp_path / "orc/train-1.orc", 0, 0, age=pa.array([], pa.string()))
    write_orc(tmp_path / "orc/train-2.orc", 120, 250, age=[7] * 129 + [None])
    write_orc(tmp_path / "orc/test-0.orc", 900, 910, age=[1] * 10)
    (tmp_path / "orc/README.md").write_text("Visits")
    assert orc.ORCFile(tmp_path / "orc/train-0.orc").nstripes == 3
    return tmp_path / "orc"


@pytest.fixture
def lines(tmp_path):
    for name, numbers in {"a": range(20), "b": range(0), "c": range(20, 45)}.items():
        rows = (json.dumps({"n": n, "words": ["w"] * 2}) + "\n" for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    return tmp_path


def numbers_in(made):
    return [n for batch in made for n in batch["n"].tolist()]


def test_a_table_format_gets_splits_types_nulls_and_a_default_shuffle(stripes):
    with pytest.raises(ArgumentError, match="split="):
        Orc(stripes)
    source = Orc(stripes, split="train")
    assert "Orc(3 files" in repr(source)
    assert source.column("n").tolist() == list(range(250))
    assert source[0]["age"].dtype == np.float64 and np.isnan(source[249]["age"])
    assert Orc(stripes, split="test")[0]["age"].dtype == np.int64
    assert Orc(stripes, ["age"], split="train", fill_null={"age": -1})[249] == {"age": -1}

    order = numbers_in(loader(source, 25))
    assert order == numbers_in(loader(source, 25, sampler=samplers.Blocks())) != sorted(order)
    assert sorted(order) == list(range(250))


def test_it_resumes_anywhere_and_knows_its_data_wherever_it_lies(stripes):
    check_resumes_anywhere(lambda: loader(Orc(stripes, ["n"], split="train"), 48), steps=7)
    state = loader(Orc(stripes, split="train"), 48).state_dict()
    moved = stripes.rename(stripes.with_name("moved"))
    loader(Orc(moved, split="train"), 48).load_state_dict(state)
    write_orc(moved / "train-0.orc", 1000, 1120, age=list(range(120)))
    with pytest.raises(raydl.StateMismatchError):
        loader(Orc(moved, split="train"), 48).load_state_dict(state)


def test_rows_are_traced_to_their_files_and_excluded(stripes):
    source = Orc(stripes, ["n"], split="train")
    origins = loader(source, 125, sampler=samplers.Sequential()).origins(epoch=0, step=1)
    assert origins[0] == [raydl.Origin(0, str(stripes / "train-2.orc"), 5)]
    made = loader(source, 125, exclude=origins[0])
    kept = [n for batch in made for n in batch["n"][batch.valid].tolist()]
    assert set(range(250)) - set(kept) == {125}


def test_indexes_and_nulls_are_cached_until_a_file_changes(stripes, monkeypatch):
    Orc(stripes, split="train")
    scans = Orc.scans
    with monkeypatch.context() as patch:
        patch.setattr(Orc, "read_chunk", None)
        Orc(stripes, split="train")
    assert Orc.scans == scans

    write_orc(stripes / "train-2.orc", 120, 250, age=[7] * 130)
    assert Orc(stripes, split="train")[0]["age"].dtype == np.int64
    assert Orc.scans == scans + 1


def test_remote_files_are_retried_and_kept_on_disk(stripes, tmp_path):
    readers = raydl.Readers(per_shard=0, disk_cache="10MB", disk_cache_dir=tmp_path / "cache")
    with http.Server(stripes) as server:
        source = Orc(server.url("train-{0,2}.orc"), ["n"])
        made = loader(source, 50, readers=readers)
        server.faults.extend([503, "drop"])
        first = numbers_in(made)
        assert sorted(first) == list(range(250)) and not server.faults
        made.close()
        again = loader(source, 50, readers=readers)
        server.sent.clear()
        assert numbers_in(again) == first
        assert server.bytes_sent < 10  # It asks whether the files have changed.


def test_a_damaged_file_is_named(stripes):
    source = Orc(stripes, ["n"], split="train")
    path = stripes / "train-2.orc"
    times = path.stat()
    path.write_bytes(bytes(times.st_size))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(DataError, match=r"Cannot read rows 50 to 99 of .*train-2\.orc"):
        source[170]
    with pytest.raises(DataError, match=r"train-2\.orc"):
        JsonLines.index_files(Orc.list_files(path), Orc.scan)


@pytest.mark.parametrize(
    ("reads", "sampler", "call"),
    [
        ("chunks", samplers.Shuffled(), ("chunk", False)),
        ("either", samplers.Shuffled(), ("rows", True)),
        ("either", samplers.Blocks(), ("chunk", False)),
        ("rows", samplers.Blocks(), ("rows", True)),
    ],
)
def test_the_way_of_reading_follows_the_sampler_and_changes_no_batch(lines, reads, sampler, call):
    expected = list(global_batches(shards(loader(JsonLines(lines), 9, sampler=sampler), 1)))
    source = JsonLines(lines, reads=reads)
    made = loader(source, 9, sampler=sampler)
    source.calls.clear()  # The loader has looked at some samples.
    assert list(global_batches(shards(made, 1))) == expected
    assert set(source.calls) == {call}


@pytest.mark.parametrize("reads", ["chunks", "rows"])
def test_a_bad_record_spoils_no_other(lines, reads):
    path = lines / "c.jsonl"
    path.write_text(path.read_text().replace('"n": 23', '"n" 23'))
    source = JsonLines(lines, reads=reads)
    with pytest.raises(SampleError, match=r"Sample 23 \(.*c\.jsonl\).*JSONDecodeError"):
        numbers_in(loader(source, 45))
    kept = numbers_in(loader(source, 45, on_error="replace"))
    assert set(range(45)) - set(kept) == {23}


def test_a_change_to_a_sample_does_not_reach_its_chunk():
    source = Given(lambda: [{"n": [1]}, ValueError("lost")])
    source[0]["n"].append(2)
    assert source[0] == {"n": [1]}
    with pytest.raises(SampleError, match="Sample 1.*lost"):
        source[1]


def test_one_column_is_read_alone(lines):
    path = lines / "a.jsonl"
    path.write_text(path.read_text().replace("words", "lost!"))
    assert JsonLines(lines).subset([44, 0]).column("n").tolist() == [44, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([{"n": 1}], "rows 0 to 1.*asked for 2 rows, but returned 1"),
        (
            {"n": np.arange(3)},
            "read_chunk was asked for 2 rows, but returned the column 'n' with 3",
        ),
        (np.arange(2), "must return a list or a dict of columns, not a ndarray"),
    ],
)
def test_a_chunk_of_another_length_or_kind_is_an_error(result, message):
    with pytest.raises(DataError, match=message):
        Given(lambda: result)[0]


def test_a_layout_that_contradicts_itself_is_an_error(lines):
    files = JsonLines.list_files(lines)
    with pytest.raises(ArgumentError, match=r"a list for each file.*\[\[512, 40\], \[7\]\]"):
        sources.ChunkLayout([20, 0, 25], files)
    with pytest.raises(ArgumentError, match="has 1 lists, but needs one for each of 3 files"):
        sources.ChunkLayout([[20, 25]], files)
    with pytest.raises(ArgumentTypeError, match="what list_files returns"):
        sources.ChunkLayout([[20]], ["a.jsonl"])
    with pytest.raises(ArgumentTypeError, match="needs a method read_rows"):
        Given(list, reads="rows")
    with pytest.raises(DataError, match="no rows"):
        Given(list, chunks=[[0], []])


def test_readers_give_the_same_batches(stripes, lines, cluster):
    for source in (Orc(stripes, split="train"), JsonLines(lines, reads="rows", in_blocks=False)):
        expected = list(global_batches(shards(loader(source, 20), 1)))
        with loader(source, 20, readers=raydl.Readers(per_shard=2)) as made:
            assert list(global_batches(shards(made, 1))) == expected


@pytest.mark.parametrize("name", ["Arrow", "ArrayFiles", "Lance", "MDS"])
def test_raydl_s_own_formats_stand_on_the_same_interface(name):
    assert issubclass(getattr(sources, name), sources.Chunked)


class InMemory(sources.ChunkedTable):
    def __init__(self, *tables, **layout):
        self.tables = tables
        chunks = [[len(table)] for table in tables]
        super().__init__(sources.ChunkLayout(chunks, **layout), [each.schema for each in tables])

    def read_chunk(self, chunk, fields, storage):
        return self.tables[chunk.part]

    def read_columns(self, fields, storage):
        return self.tables


def test_a_change_to_a_list_or_array_does_not_reach_its_column():
    source = Given(lambda: {"n": [[1], np.zeros(2)]})
    source[0]["n"].append(2)
    assert source[0]["n"] == [1]
    source[1]["n"][0] = 5
    assert source[1]["n"].tolist() == [0, 0]


def test_columns_are_just_the_stated_fields():
    assert Given(lambda: {"key": ["a", "b"], "n": [1, 2]})[0] == {"n": 1}
    with pytest.raises(DataError, match="asked for the field 'n', but left it out"):
        Given(lambda: {"key": ["a", "b"]})[0]


def test_decode_may_return_an_exception_or_a_view_of_a_record():
    class Checked(Given):
        def decode(self, records, fields):
            return [{"n": memoryview(each)} if each else ValueError("empty") for each in records]

    source = Checked(lambda: [b"a", b""])
    assert source[0] == {"n": b"a"}
    with pytest.raises(SampleError, match="Sample 1.*empty"):
        source[1]


def test_a_whole_column_has_a_value_for_each_row():
    class Short(Given):
        def read_columns(self, fields, storage):
            yield {"n": np.arange(1)}

    with pytest.raises(DataError, match="gave 1 rows of 'n', not 2"):
        Short(list).column("n")


def test_pieces_of_a_column_may_differ_in_type():
    narrow = pa.table({"n": pa.array([1], pa.int32())})
    assert InMemory(narrow, pa.table({"n": [2**40]})).column("n").tolist() == [1, 2**40]


def test_tables_with_one_fingerprint_do_not_share_their_nulls(tmp_path, monkeypatch):
    for location in (None, "table"):
        for values, dtype in (([1, None], np.float64), ([1, 2], np.int64)):
            folder = tmp_path / f"{location}-{values[1]}"
            folder.mkdir()
            monkeypatch.chdir(folder)
            source = InMemory(pa.table({"n": values}), location=location, fingerprint="v1")
            assert source[0]["n"].dtype == dtype


def test_two_scans_of_one_file_are_cached_apart(lines):
    def sizes(file, storage):
        return {"size": file.size}

    files = JsonLines.list_files(lines, ".jsonl")
    assert list(JsonLines.index_files(files, sizes, cache="1")[0]) == ["size"]
    assert list(JsonLines.index_files(files, JsonLines.scan, cache="1")[0]) == ["offsets"]
    assert list(JsonLines.index_files(files, sizes, cache="1 /any table")[0]) == ["size"]


def test_a_location_may_be_a_path_and_chunks_a_generator(tmp_path):
    source = Given(lambda: {"n": [1, 2]}, chunks=iter([[2]]), location=tmp_path)
    assert str(tmp_path) in repr(source)
    assert source[1] == {"n": 2}


def test_a_fingerprint_that_would_be_ignored_is_an_error():
    class Versioned(Given):
        fingerprint = "v1"

    with pytest.raises(ArgumentError, match=r"ChunkLayout\(..., fingerprint="):
        Versioned(list)


def test_a_deleted_source_is_freed_although_its_chunk_holds_an_error():
    def records():
        try:
            raise ValueError("lost")
        except ValueError as error:
            return [{"n": 1}, error]

    source = Given(records)
    assert source[0] == pickle.loads(pickle.dumps(source))[0] == {"n": 1}
    reference = weakref.ref(source)
    del source
    eventually(lambda: gc.collect() >= 0 and reference() is None, seconds=2)


def test_threads_that_want_one_thing_at_once_make_it_once():
    storage = sources.Storage()
    second_maker = threading.Barrier(2)

    def make():
        with contextlib.suppress(threading.BrokenBarrierError):
            second_maker.wait(timeout=0.1)
        return object()

    with storage, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: storage.remembered("table", make), range(2))
    assert first is second


def test_a_sample_does_not_copy_the_whole_tensor_that_it_is_a_row_of():
    source = Given(lambda: {"n": torch.zeros(2, 3, 4, 4)})
    assert source[0]["n"].untyped_storage().nbytes() == 3 * 4 * 4 * 4
