"""A user's source with `chunks`, whose `__getitems__` returns columns."""

import datetime
import random
from collections import Counter

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.core import columns
from raydl.data import chunked
from raydl.storage import context
from testbed.writers import write_parquet
from tests.helpers.support import loader, photo, shards

SIZES = [40, 25, 0, 40, 15, 40, 40]
ROWS = sum(SIZES)


def as_dict(indices):
    return {"n": np.array(indices), "x": np.outer(indices, [1, 2]).astype("f4")}


def as_table(indices):
    pairs = pa.array([[n, 2 * n] for n in indices], pa.list_(pa.float32(), 2))
    return pa.table({"n": indices, "x": pairs})


FORMS = {
    "arrays": as_dict,
    "tensors": lambda indices: {k: torch.from_numpy(v) for k, v in as_dict(indices).items()},
    "lists": lambda indices: {name: list(column) for name, column in as_dict(indices).items()},
    "table": as_table,
    "batch": lambda indices: as_table(indices).to_batches()[0],
    "Arrow arrays": lambda indices: {name: as_table(indices)[name] for name in ("n", "x")},
    "rows": lambda indices: [{"n": n, "x": np.float32([n, 2 * n])} for n in indices],
}


class Numbers(sources.Source):
    def __init__(self, read=as_dict, chunks=SIZES, schema=None, length=ROWS):
        self.read = read
        self.chunks = chunks
        self.schema = schema
        self.length = length
        self.calls = []

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        self.calls.append(indices)
        return self.read(indices)

    def file_of(self, index):
        return f"part-{index // 100}"


def failing_at(bad):
    def read(indices):
        if not bad.isdisjoint(indices):
            raise OSError("wrong checksum")
        return as_dict(indices)

    return read


def joined(batches, name):
    return torch.cat([batch[name][batch.valid] for batch in batches])


@pytest.mark.parametrize("chunks", [SIZES, None], ids=["chunks", "no chunks"])
@pytest.mark.parametrize("read", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_batches(read, chunks):
    source = Numbers(read, chunks)
    batches = list(loader(source, 16))
    for batch in batches:
        assert batch["n"].equal(batch.indices)
        assert batch["x"].dtype == torch.float32
        assert batch["x"].equal(batch.indices[:, None] * torch.tensor([1.0, 2.0]))
    assert sorted(joined(batches, "n").tolist()) == list(range(ROWS))
    assert source[-1]["n"] == ROWS - 1


def test_it_has_the_order_of_parquet_with_the_same_row_groups(tmp_path):
    parquet = sources.Parquet(
        write_parquet(tmp_path / "a.parquet", {"n": range(ROWS)}, row_group_size=30)
    )
    own = Numbers(chunks=[30] * 6 + [20])
    assert joined(loader(own, 16), "n").equal(joined(loader(parquet, 16), "n"))
    mixes = [loader(sources.Mix([source]), 16) for source in (own, parquet)]
    assert joined(mixes[0], "n").equal(joined(mixes[1], "n"))


@pytest.mark.parametrize("world", [1, 2])
def test_each_chunk_is_read_about_once_an_epoch(world):
    source = Numbers(chunks=[50] * 40, length=2000)
    for shard in shards(loader(source, 16), world):
        list(shard)
    assert {len(call) for call in source.calls} == {50}
    assert 40 <= len(source.calls) <= 50


@pytest.mark.parametrize("read", [as_dict, as_table])
@pytest.mark.parametrize("chunks", [SIZES, None])
def test_columns_never_become_rows(read, chunks, monkeypatch):
    schema = {"n": "float32", "x": sources.Array("float64", (2,))}
    source = Numbers(read, chunks, schema)
    steps = [T.Rename({"x": "y"})]
    made = [
        loader(each, 16, transform=steps)
        for each in (source, source.subset(range(0, ROWS, 2)), sources.Concat([source, source]))
    ]
    made.append(loader(sources.Mix([source, source]), 16, transform=steps))
    monkeypatch.setattr(columns.Columns, "rows", None)
    for each in made:
        for batch in each:
            assert (batch["n"].dtype, batch["y"].dtype) == (torch.float32, torch.float64)
    assert source.column("n").tolist() == list(range(ROWS))


def test_the_one_rule_holds_with_bad_samples():
    source = Numbers(failing_at({3, 77}))
    raydl.testing.check(loader(source, 12, on_error="replace"), steps=18, resume_at=[5])


@pytest.mark.parametrize("chunks", [SIZES, None])
def test_a_bad_sample_is_named_and_replaced_alone(chunks):
    with pytest.raises(raydl.SampleError, match=r"133.*part-1.*wrong checksum"):
        list(loader(Numbers(failing_at({133}), chunks), 16))
    batches = list(loader(Numbers(failing_at({133}), chunks), 16, on_error="replace"))
    assert sorted(joined(batches, "n").tolist()) == [n for n in range(ROWS) if n != 133]
    assert [n for batch in batches for n in batch["n"][~batch.valid].tolist()] == [134]


def test_a_bad_sample_costs_few_calls():
    source = Numbers(failing_at({700}), [1024], length=1024)
    list(loader(source, 64, on_error="replace"))
    assert len(source.calls) == 1 + 2 * 10


def test_a_bad_chunk_is_replaced_however_long_it_is():
    source = Numbers(failing_at(set(range(20_000))), [20_000] * 4, length=80_000)
    made = loader(source, 4, on_error="replace", sampler=samplers.Sequential())
    batch = next(iter(made))
    assert not batch.valid.any() and (batch["n"] >= 20_000).all()
    assert len(source.calls) < 500


def test_a_mix_drops_the_rows_of_a_bad_chunk():
    source = Numbers(failing_at(set(range(40, 65))))
    found = joined(loader(sources.Mix([source]), 8, on_error="replace"), "n")
    assert sorted(found.tolist()) == [*range(40), *range(65, ROWS)]


def test_a_fault_of_the_network_is_tried_again():
    faults = [ConnectionResetError()]

    def read(indices):
        if faults:
            raise faults.pop()
        return as_dict(indices)

    assert len(joined(loader(Numbers(read), 16), "n")) == ROWS


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (
            lambda indices: as_dict(indices[1:]),
            "asked for 1 rows, but returned the column 'n' with 0",
        ),
        (lambda indices: {"n": indices, "name": "abc"}, "the column 'name' as one str"),
        (lambda indices: None, "must return a list with a sample for each index"),
    ],
)
def test_a_wrong_result_is_explained(read, message):
    with pytest.raises(raydl.SampleError, match=message):
        list(loader(Numbers(read), 16))


@pytest.mark.parametrize("chunks", [[100, 99], 50, [300, -100], [100.0, 100.0]])
def test_wrong_chunks_are_refused(chunks):
    with pytest.raises(ValueError, match="Numbers.chunks must list.* 200 in all"):
        loader(Numbers(chunks=chunks), 16)


@pytest.mark.parametrize("chunks", [["some", "text"], [[1, 2], [3]], [0, 7, 19], 512])
def test_an_attribute_of_that_name_may_mean_something_else(chunks):
    class Passages(sources.Source):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"n": index}

    expected = joined(loader(Passages(), 4), "n")
    Passages.chunks = chunks
    assert joined(loader(Passages(), 4), "n").equal(expected)


def test_a_source_needs_one_of_the_two_methods():
    class Empty(sources.Source):
        def __len__(self):
            return 3

    with pytest.raises(TypeError, match="Empty needs __getitem__ or __getitems__"):
        loader(Empty(), 2)


def test_a_state_notices_other_chunks():
    made = loader(sources.Mix([Numbers()]), 8)
    with pytest.raises(raydl.StateMismatchError, match="chunks"):
        loader(sources.Mix([Numbers(chunks=SIZES[::-1])]), 8).load_state_dict(made.state_dict())


def test_subsets_splits_and_columns():
    source = Numbers(lambda indices: {"n": np.array(indices), "odd": np.array(indices) % 2})
    train, held_out = source.split([0.8, 0.2], stratify="odd")
    assert held_out.column("odd").sum() == 20
    found = joined(loader(train, 16), "n").tolist() + held_out.column("n").tolist()
    assert sorted(found) == list(range(ROWS))

    scattered = np.random.default_rng(0).integers(0, ROWS, 2000)
    source.calls.clear()
    assert np.array_equal(source.subset(scattered).column("n"), scattered)
    assert len(source.calls) == np.count_nonzero(SIZES)


def test_subsets_use_a_column_method_of_the_source():
    class WithLabels(Numbers):
        def column(self, name):
            return np.arange(ROWS) % 3 if name == "label" else super().column(name)

    source = WithLabels()
    assert source.subset([4, 5]).column("label").tolist() == [1, 2] and not source.calls
    assert source.subset([4, 5]).column("n").tolist() == [4, 5]


@pytest.mark.parametrize("wrap", [dict, pa.table])
def test_pack(wrap):
    def read(indices):
        return wrap({"input_ids": [[n + 1] * (n % 5 + 1) for n in indices]})

    tokens = joined(loader(sources.Pack(Numbers(read), 32), 2), "input_ids")
    assert Counter(tokens[tokens > 0].tolist()) == {n + 1: n % 5 + 1 for n in range(ROWS)}


@pytest.mark.parametrize("join", [sources.Concat, sources.Mix])
def test_times_meet_in_the_finest_unit(join):
    day = datetime.datetime(2024, 3, 1)
    seconds = Numbers(lambda indices: {"at": np.full(len(indices), day, "datetime64[s]")})
    micros = Numbers(lambda indices: pa.table({"at": [day] * len(indices)}))
    assert set(joined(loader(join([seconds, micros]), 16), "at").tolist()) == {pa.scalar(day).value}


@pytest.mark.parametrize(
    "read",
    [
        lambda indices: pa.table({"n": pa.array([n or None for n in indices], pa.int64())}),
        lambda indices: {"n": np.ma.masked_equal(indices, 0)},
    ],
    ids=["Arrow", "masked"],
)
def test_a_null_among_integers_is_bad_unless_the_schema_has_floats(read):
    with pytest.raises(raydl.SampleError, match="float type in the source's schema"):
        list(loader(Numbers(read), 16))
    batches = list(loader(Numbers(read, schema={"n": "float32"}), 16))
    assert {batch["n"].dtype for batch in batches} == {torch.float32}
    assert joined(batches, "n").isnan().sum() == 1


def test_only_the_sample_that_does_not_fit_the_schema_is_bad():
    source = Numbers(lambda indices: {"n": np.array(indices) - 1}, schema={"n": "uint8"})
    found = joined(loader(source, 16, on_error="replace"), "n")
    assert sorted(found.tolist()) == list(range(ROWS - 1))


def test_other_kinds_of_columns():
    def read(indices):
        records = np.array([(n, n / 2) for n in indices], [("id", ">i2"), ("half", "f4")])
        return {
            "record": records,
            "frame": pd.DataFrame({"n": indices}),
            "name": np.array(list(map(str, indices))),
            "image": [photo(4, 6, n) for n in indices],
            "ids": [np.arange(n % 3) for n in indices],
        }

    made = loader(Numbers(read, [6, 6], length=12), 4, collate={"ids": collate.List()})
    for batch in made:
        indices = batch.indices.tolist()
        assert batch["record"]["id"].tolist() == batch["frame"]["n"].tolist() == indices
        assert batch["name"] == list(map(str, indices))
        assert list(map(len, batch["ids"])) == [n % 3 for n in indices]
        assert np.array_equal(batch["image"][0].permute(1, 2, 0), photo(4, 6, indices[0]))


def test_a_buffer_may_be_used_again():
    buffer = np.empty(40, np.int64)

    def read(indices):
        buffer[: len(indices)] = indices
        return {"n": buffer[: len(indices)]}

    assert all(batch["n"].equal(batch.indices) for batch in loader(Numbers(read), 16))


def test_random_draws_are_seeded_for_each_sample():
    def read(indices):
        return {"n": indices, "noise": [random.random() for _ in indices]}

    made = loader(Numbers(read, [10, 10], length=20), 4)
    raydl.testing.check(made, steps=6, worlds=[2], resume_at=[2])
    noise = [*joined(made, "noise").tolist(), *joined(made, "noise").tolist()]
    assert len(set(noise)) == 40


def test_a_change_between_epochs_reaches_the_chunks_that_are_kept():
    class Shifted(sources.Source):
        chunks = (10, 10)
        epoch = 0

        def __len__(self):
            return 20

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitems__(self, indices):
            return {"epoch": np.full(len(indices), self.epoch)}

    made = loader(Shifted(), 4)
    for epoch in range(3):
        assert set(joined(made, "epoch").tolist()) == {epoch}


@pytest.mark.parametrize("read", [as_dict, FORMS["rows"]])
def test_a_collate_function_cannot_change_a_kept_chunk(read):
    def doubled(samples):
        for sample in samples:
            sample["x"] *= 2
        return {"x": np.stack([np.asarray(sample["x"]) for sample in samples])}

    made = loader(Numbers(read).subset([5] * 8), 2, collate=doubled)
    assert {tuple(row) for batch in made for row in batch["x"].tolist()} == {(10, 20)}


@pytest.mark.parametrize("read", [as_dict, FORMS["rows"]])
def test_a_full_shuffle_keeps_only_so_many_chunks(read, monkeypatch):
    monkeypatch.setattr(context, "CHUNK_BYTES_KEPT", 1000)
    monkeypatch.setattr(chunked, "LOADS_AT_ONCE", 1)
    source = Numbers(read)
    batches = list(loader(source, 16, sampler=samplers.Shuffled()))
    assert all(batch["n"].equal(batch.indices) for batch in batches)
    assert len(source.calls) > len(SIZES)


class Hdf5(sources.Source):
    def __init__(self, path):
        self.file = h5py.File(path)
        self.chunks = [own[0].stop - own[0].start for own in self.file["x"].iter_chunks()]

    def __len__(self):
        return len(self.file["x"])

    def __getitems__(self, indices):
        return {name: array[indices[0] : indices[-1] + 1] for name, array in self.file.items()}


class ArrowFile(sources.Source):
    def __init__(self, path):
        self.path = path
        with pa.ipc.open_file(path) as file:
            self.chunks = [len(file.get_batch(n)) for n in range(file.num_record_batches)]
        self.starts = np.cumsum([0, *self.chunks])

    def __len__(self):
        return int(self.starts[-1])

    def __getitems__(self, indices):
        chunk = np.searchsorted(self.starts, indices[0], side="right") - 1
        with pa.ipc.open_file(self.path) as file:
            return file.get_batch(chunk).slice(indices[0] - self.starts[chunk], len(indices))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        for name, array in as_dict(range(ROWS)).items():
            file.create_dataset(name, data=array, chunks=(32, *array.shape[1:]), compression="gzip")
    return path


def test_adapters_for_hdf5_and_arrow_files(tmp_path):
    table = as_table(list(range(ROWS)))
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=32)
    expected = joined(loader(Numbers(chunks=[32] * 6 + [8]), 16), "x")
    for source in (Hdf5(write_hdf5(tmp_path / "a.h5")), ArrowFile(tmp_path / "a.arrow")):
        assert joined(loader(source, 16), "x").equal(expected)
        raydl.testing.check(loader(source, 16), steps=4)


def test_a_damaged_chunk_of_an_hdf5_file(tmp_path):
    path = write_hdf5(tmp_path / "a.h5")
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 16)
    found = joined(loader(Hdf5(path), 16, on_error="replace"), "n")
    assert sorted(found.tolist()) == [*range(64), *range(96, ROWS)]
