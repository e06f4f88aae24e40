"""A field of several sources has one dtype and one unit of time, whoever reads it."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
import torch

from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import DataError
from testbed.writers import write_parquet
from tests.helpers.support import loader, shards

NULL = np.iinfo(np.int64).min
DAY = datetime.datetime(2024, 3, 1)
JOINS = pytest.mark.parametrize("join", [sources.Concat, sources.Mix])


def column(source, name="at"):
    """From ranks of one row each, so that no batch sees two sources."""
    made = loader(source, 2, collate={name: collate.List()})
    return [value for shard in shards(made, 2) for batch in shard for value in batch[name]]


def table(values, kind):
    return sources.Table({"at": pa.array(values, kind)})


@JOINS
@pytest.mark.parametrize(
    ("value", "coarse", "fine"),
    [
        (DAY, pa.timestamp("s"), pa.timestamp("ms")),
        (DAY, pa.date32(), pa.timestamp("us", "UTC")),
        (datetime.timedelta(seconds=90), pa.duration("s"), pa.duration("ns")),
        (datetime.time(1, 2, 3), pa.time32("s"), pa.time64("us")),
    ],
)
def test_times_arrive_in_the_finest_unit(join, value, coarse, fine):
    both = join([table([value, None], coarse), table([value, None], fine)])
    expected = pa.scalar(value, fine).value
    assert sorted(map(int, column(both))) == [NULL, NULL, expected, expected]


@JOINS
def test_times_inside_structs_and_lists(join):
    def nested(unit):
        time = pa.timestamp(unit)
        kind = pa.struct({"one": time, "many": pa.list_(time)})
        return table([{"one": DAY, "many": []}, {"one": DAY, "many": [DAY, DAY]}], kind)

    expected = pa.scalar(DAY, pa.timestamp("ms")).value
    made = loader(join([nested("s"), nested("ms")]), 4, collate={"at.many": collate.List()})
    (batch,) = made
    assert batch["at"]["one"].tolist() == [expected] * 4
    assert torch.cat(batch["at"]["many"]).tolist() == [expected] * 4


@JOINS
def test_times_in_records_in_lists_of_lists(join):
    def nested(unit):
        kind = pa.list_(pa.list_(pa.struct({"start": pa.timestamp(unit)})))
        return table([[[{"start": DAY}]]] * 2, kind)

    found = {int(value[0][0]["start"]) for value in column(join([nested("s"), nested("ms")]))}
    assert found == {pa.scalar(DAY, pa.timestamp("ms")).value}


def test_units_pass_through_subsets_and_nesting():
    seconds, millis, micros = (table([DAY] * 2, pa.timestamp(u)) for u in ("s", "ms", "us"))
    inner = sources.Concat([seconds, millis])
    assert set(inner.column("at")) == {inner[0]["at"]} == {millis[0]["at"]}
    outer = sources.Mix([sources.Mix([inner.subset([0, 3])]), micros])
    assert set(map(int, column(outer))) == {micros[0]["at"]}


def test_streams_of_parquet(tmp_path):
    def stream(unit, **options):
        stored = {"at": pa.array([DAY] * 2, pa.timestamp(unit)), "id": [1, 2]}
        path = write_parquet(tmp_path / f"{unit}.parquet", stored)
        return sources.Stream(path, shuffle_buffer=0, **options)

    expected = {pa.scalar(DAY, pa.timestamp("us")).value}
    assert set(map(int, column(sources.Mix([stream("ms"), stream("us")])))) == expected

    with pytest.raises(DataError, match="preprocess may have converted it"):
        loader(sources.Mix([stream("ms", preprocess=dict), stream("us")]), 2)
    typed = stream("ms", preprocess=dict, columns={"at": pa.timestamp("us"), "id": None})
    assert set(map(int, column(sources.Mix([typed, stream("us")])))) == expected

    without = [stream(unit, preprocess=lambda row: {"id": row["id"]}) for unit in ("ms", "us")]
    assert len(column(sources.Mix(without), "id")) == 4


@JOINS
@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([1, 2], pa.int64(), "a number of unknown unit in source 0"),
        ([1, 2], pa.duration("ns"), "a duration in ns in source 0, a point in time"),
        ([10**12] * 2, pa.timestamp("s"), "1000000000000 s, which int64 cannot hold in ns"),
    ],
)
def test_what_has_no_common_unit_is_refused(join, values, kind, message):
    with pytest.raises(DataError, match=message):
        column(join([table(values, kind), table([1, 2], pa.timestamp("ns"))]))


@JOINS
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"x": x}, lambda batch: batch["x"]),
        (lambda x: {"a": {"x": x}}, lambda batch: batch["a"]["x"]),
        (lambda x: (x, 1), lambda batch: batch[0]),
        (lambda x: {"cameras": [{"x": x}, {"x": x}]}, lambda batch: batch["cameras"][1]["x"]),
        (lambda x: {"x": torch.tensor(x)}, lambda batch: batch["x"]),
    ],
)
def test_every_rank_gets_the_same_dtype(join, wrap, unwrap):
    both = join([[wrap(np.full(3, 0.5, dtype))] * 4 for dtype in ("float32", "float64")])
    dtypes = {unwrap(batch).dtype for shard in shards(loader(both, 2), 2) for batch in shard}
    assert dtypes == {torch.float64}


def test_a_tensor_stays_one():
    both = sources.Concat([[{"x": torch.ones(2)}], [{"x": torch.ones(2, dtype=torch.float64)}]])
    assert both[0]["x"].dtype == torch.float64


@JOINS
def test_pixels_on_two_scales_are_left_to_a_transform(join):
    parts = [[{"image": np.full((4, 4), 255, np.uint8)}], [{"image": np.ones((4, 4), np.float32)}]]
    with pytest.raises(DataError, match="uint8 pixels in one source and floats in another"):
        loader(join(parts), 2)

    def scaled(row):
        image = row["image"]
        return {"image": image / np.float32(255) if image.dtype == np.uint8 else image}

    (batch,) = loader(join(parts), 2, transform=T.Map(scaled))
    assert batch["image"].unique().tolist() == [1]


@JOINS
def test_16_bit_pixels_do_not_darken_8_bit_ones(join):
    white = [[{"image": np.full((4, 4, 3), np.iinfo(kind).max, kind)}] for kind in ("u1", "u2")]
    (batch,) = loader(join(white), 2, transform=T.ToFloat())
    assert batch["image"].unique().tolist() == [1]
    with pytest.raises(DataError, match="uint8 pixels in one source and uint16 in another"):
        loader(join(white), 2)


@JOINS
@pytest.mark.parametrize(("other", "number"), [("int32", int), ("float32", float)])
def test_transforms_still_get_python_values(join, other, number):
    def ended(row):
        if row["domain"]:
            return {"ids": [*row["ids"], 9]}
        assert type(row["label"]) is number
        return {"ids": row["ids"] + [9]}

    arrays = {"ids": np.array([1, 2], other), "label": np.ones((), other)[()]}
    (batch,) = loader(join([[{"ids": [1, 2], "label": 1}], [arrays]]), 2, transform=T.Map(ended))
    assert batch["ids"].tolist() == [[1, 2, 9]] * 2


@JOINS
@pytest.mark.parametrize("later", [0.5, "x", [[1], [2, 3]]])
def test_a_later_value_of_another_kind_is_left_alone(join, later):
    both = join([[{"x": 0}, {"x": later}], [{"x": np.int32(1)}] * 2])
    (batch,) = loader(both, 4, collate=lambda rows: {"x": [repr(row["x"]) for row in rows]})
    assert repr(later) in batch["x"]
