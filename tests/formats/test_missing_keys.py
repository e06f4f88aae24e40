"""In JSON Lines a missing key is a null, and a field has one form in every batch."""

import json
import math

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.batching.collation import Collation
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, join
from raydl.formats.text import survey
from testbed.writers import write_tar
from tests.helpers.streams import stream
from tests.helpers.support import loader

TOOLS = [{"name": "f", "parameters": {"x": {"type": "int"}}}, {"name": "g"}]
OPTIONAL = {"remarks": "ok", "score": 3, "flag": True, "tools": TOOLS, "image": {"url": "a"}}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sparse_rows(count=8, full=(2, 7)):
    return [{"n": n, **(OPTIONAL if n in full else {})} for n in range(count)]


def values(batches, name):
    found = [value for batch in batches for value in batch[name]]
    found = [value.tolist() if torch.is_tensor(value) else value for value in found]
    return [None if isinstance(value, float) and math.isnan(value) else value for value in found]


STEPS = {
    "nothing": {},
    "columns": {"columns": ["n", *OPTIONAL]},
    "filter": {"filter": pc.field("n") >= 0},
    "row function": {"preprocess": lambda row: row},
    "copying function": {"preprocess": lambda row: {**row}},
    "batched": {"preprocess": sources.batched(lambda rows: rows)},
    "transform": {"loading": {"transform": T.Select("n", *OPTIONAL)}},
    "List": {"loading": {"collate": collate.List()}},
}


@pytest.mark.filterwarnings("ignore:.*ranks share")
@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_missing_key_is_a_null_on_any_world(tmp_path, step, world):
    rows = sparse_rows()
    made = stream(write_rows(tmp_path / "a.jsonl", rows), 4, **step)
    ranks = [list(made.shard(rank, world)) for rank in range(world)]
    batches = [batch for each_step in zip(*ranks, strict=True) for batch in each_step]
    for name in OPTIONAL:
        assert values(batches, name) == [row.get(name) for row in rows]
    dtypes = {(batch["n"].dtype, batch["score"].dtype, batch["flag"].dtype) for batch in batches}
    assert dtypes == {(torch.int64, torch.float64, torch.float64)}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_keys_that_the_first_block_and_file_lack(tmp_path, step):
    write_rows(tmp_path / "0.jsonl", sparse_rows(4, ()))
    write_rows(tmp_path / "1.jsonl", sparse_rows(1100, [1099]))
    batches = list(stream(tmp_path, 276, lanes=1, **step))
    assert [value for value in values(batches, "tools") if value] == [TOOLS]
    assert {batch["score"].dtype for batch in batches} == {torch.float64}


def test_functions_and_filters_see_a_null_in_every_block(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", sparse_rows(1100, [1099]))
    for options in (
        {"filter": pc.field("remarks") == "ok"},
        {"filter": pc.field("tools").is_valid()},
        {"preprocess": lambda row: row["tools"] and row},
        {"preprocess": sources.batched(lambda rows: rows.filter(pc.is_valid(rows["tools"])))},
    ):
        assert values(stream(path, **options), "n") == [1099]
    with pytest.raises(raydl.SampleError, match="KeyError"):
        list(stream(path, preprocess=lambda row: row["misspelt"]))


def test_preprocess_can_still_tell_that_a_key_is_missing(tmp_path):
    def summary(row):
        row |= {"has": "tools" in row, "weight": row.get("score", 1)}
        for name in OPTIONAL:
            row.pop(name, None)
        return row

    (batch,) = stream(write_rows(tmp_path / "a.jsonl", sparse_rows(3)), preprocess=summary)
    assert list(batch) == ["n", "has", "weight"]
    assert batch["has"].tolist() == [False, False, True]
    assert batch["weight"].tolist() == [1, 1, 3] and batch["weight"].dtype == torch.int64


def test_a_filled_key_keeps_its_integers(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", sparse_rows(3))
    zero_for_null = T.Map(lambda score: score or 0, field="score")
    for made in (
        stream(path, fill_null={"score": 0}),
        stream(path, 4, {"transform": zero_for_null}),
    ):
        (batch,) = made
        assert batch["score"].tolist() == [0, 0, 3] and batch["score"].dtype == torch.int64


def test_a_missing_list_is_padded_like_an_empty_one(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"n": 0}] * 20 + [{"n": 0}, {"n": 1, "ids": [4, 5]}])
    batches = list(stream(path, 2, {"collate": collate.Padded()}))
    assert values(batches, "ids_mask")[-3:] == [[], [False, False], [True, True]]
    assert {batch["ids"].dtype for batch in batches} == {torch.int64}


def test_a_key_that_comes_after_the_survey_is_a_null_in_its_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_ROWS", 1024)
    path = write_rows(
        tmp_path / "a.jsonl", [{"n": 0}] * 1024 + [{"n": 1, "tag": "x"}, {"n": 2, "tag": "y"}]
    )
    first, last = stream(path, 1023)
    assert list(first) == ["n"]
    assert last["tag"] == [None, "x", "y"]
    assert values(stream(path, 512, columns={"tag": pa.string()}), "tag")[-3:] == [None, "x", "y"]
    given = stream(path, 1025, preprocess=lambda row: {"tag": None} | row)
    assert values(given, "tag")[-3:] == [None, "x", "y"]


@pytest.mark.parametrize("collator", [None, collate.List(), collate.Padded()])
def test_late_keys_of_any_kind_arrive_as_written(tmp_path, monkeypatch, collator):
    monkeypatch.setattr(survey, "_ROWS", 1024)
    path = write_rows(tmp_path / "a.jsonl", sparse_rows(1026, [1025]))
    *_, last = stream(path, 512, {"collate": collator, "meta": ["step"]})
    assert last["step"].tolist() == [2, 2]
    assert {name: last[name] for name in OPTIONAL} == {k: [None, v] for k, v in OPTIONAL.items()}


def test_a_late_key_in_the_piece_of_only_one_reader():
    collation = Collation()
    collation.missing_is_null = True
    collation.surveyed_fields = ["n"]
    pool = BufferPool(0)
    rows = [{"n": 0}, {"n": 1, "score": 3}]
    pieces = [collation(Columns.of_rows([row]), pool, "piece") for row in rows]
    batch = collation(join(collation.with_same_fields(pieces)), pool, "joined").fields
    assert batch["n"].tolist() == [0, 1]
    assert batch["score"].values == [None, 3]


def mix_of(tmp_path, *sources_rows, **options):
    paths = [write_rows(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(sources_rows)]
    return sources.Mix([sources.Stream(path, shuffle_buffer=0, **options) for path in paths])


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("options", [{}, STEPS["batched"], STEPS["row function"]])
def test_a_key_that_only_one_source_of_a_mix_has(tmp_path, options, batch_size):
    mix = mix_of(tmp_path, sparse_rows(4, ()), sparse_rows(4, range(4)), **options)
    batches = list(loader(mix, batch_size))
    for name, value in OPTIONAL.items():
        assert values(batches, name) == [value if n else None for n in values(batches, "domain")]
    dtypes = {(batch["n"].dtype, batch["score"].dtype) for batch in batches}
    assert dtypes == {(torch.int64, torch.float64)}


def test_transforms_tell_the_sources_of_a_mix_by_their_keys(tmp_path):
    mix = mix_of(tmp_path, [{"text": "a"}] * 2, [{"turns": ["b", "c"]}] * 2)
    render = T.Map(lambda row: {"text": row["text"] if "text" in row else "".join(row["turns"])})
    assert sorted(values(loader(mix, 2, transform=render), "text")) == ["a", "a", "bc", "bc"]


def test_a_list_that_only_one_source_has_is_padded_in_every_batch(tmp_path):
    mix = mix_of(tmp_path, [{"n": 0}] * 2, [{"n": 1, "ids": [4, 5]}] * 2)
    for collator in (collate.Padded(), {"ids": collate.Padded()}):
        masks = values(loader(mix, 1, collate=collator), "ids_mask")
        assert sorted(masks) == [[], [], [True, True], [True, True]]


def test_records_that_differ_among_sources_arrive_as_written(tmp_path):
    written = [{"x": 1}, {"x": 2.5, "city": "P"}]
    mix = mix_of(tmp_path, *([{"meta": meta}] * 2 for meta in written))
    batches = list(loader(mix, 2))
    expected = [written[domain] for domain in values(batches, "domain")]
    assert json.dumps(values(batches, "meta")) == json.dumps(expected)


def test_a_key_that_goes_missing_after_the_survey_is_a_null(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_ROWS", 1024)
    path = write_rows(tmp_path / "a.jsonl", [{"n": 0, "tag": "x"}] * 1024 + [{"n": 1}])
    assert values(stream(path, 512), "tag")[-2:] == ["x", None]


def test_a_misspelt_column_is_refused(tmp_path):
    with pytest.raises(raydl.RaydlError, match="no column 'remark'.*'remarks'"):
        stream(write_rows(tmp_path / "a.jsonl", sparse_rows()), columns=["n", "remark"])


@pytest.mark.parametrize("way", ["jsonl", "batched", "mix", "tar", "indexed tar"])
def test_whole_numbers_among_fractions_are_floats_in_every_batch(tmp_path, way):
    """JavaScript writes 3.0 as 3."""
    records = [{"n": 1, "price": price, "box": [price, 1]} for price in (3, 4, 2.5, 5, 6, 7)]
    rows = [{"json": record} for record in records]
    options = {}
    if "tar" in way:
        write_tar(tmp_path / "a.tar", rows)
    else:
        write_rows(tmp_path / "a.jsonl", rows)
    if way == "batched":
        options["preprocess"] = sources.batched(lambda rows: rows)
    source = sources.Stream(tmp_path, shuffle_buffer=0, **options)
    if way == "indexed tar":
        made = loader(sources.WebDataset(tmp_path), 2, sampler=samplers.Sequential())
    else:
        made = loader(sources.Mix([source], [1]) if way == "mix" else source, 2)
    batches = [batch["json"] for batch in made]
    assert values(batches, "price") == [3, 4, 2.5, 5, 6, 7]
    dtypes = {tuple(batch[name].dtype for name in records[0]) for batch in batches}
    assert dtypes == {(torch.int64, torch.float64, torch.float64)}


def test_uneven_records_arrive_as_written(tmp_path):
    written = [{"x": 1}, {"x": 1}, {"x": 2.5, "city": "P"}, {"x": 1}]
    path = write_rows(tmp_path / "a.jsonl", [{"args": args} for args in written])
    for options in ({}, STEPS["batched"]):
        assert json.dumps(values(stream(path, 2, **options), "args")) == json.dumps(written)
