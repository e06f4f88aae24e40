"""`origins`, `find` and `exclude=`. Each value in the test data tells its own file and row."""

import csv
import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import raydl
from raydl import Origin, collate, samplers, sources
from raydl import transforms as T
from tests.helpers.streams import numbers, write_numbers
from tests.helpers.support import loader, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|ranks share)")


def tokens_of(n):
    return [100 * n + t for t in range(1, 2 + n * 7 % 11)]


def tokenize(rows):
    return {"input_ids": [tokens_of(n) for n in rows["n"].to_pylist() if n % 5]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three corpora, whose rows have different numbers `n`."""
    root = tmp_path_factory.mktemp("corpora")
    for name in ("jsonl", "csv", "parquet"):
        (root / name).mkdir()
    for file in range(4):
        own = np.arange(30) + 30 * file
        lines = [json.dumps({"n": n}) + "\n" * (1 + (n % 4 == 0)) for n in own.tolist()]
        (root / "jsonl" / f"{file}.jsonl").write_text("".join(lines))
        lines = [f'{n},"{"two" + chr(10) if n % 3 else ""}lines"\n' for n in own + 1000]
        (root / "csv" / f"{file}.csv").write_text("n,text\n" + "".join(lines))
        table = pa.table({"n": own + 2000})
        pq.write_table(table, root / "parquet" / f"{file}.parquet", row_group_size=8)
    return root


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("raydl.sources.pack.data._TOKENS_AT_ONCE", 80)
    monkeypatch.setattr("raydl.sources.pack.data._MOST_WINDOW_ROWS", 6)


def stored(origin):
    """Opens the file as a user would, and returns the row's `n`."""
    if origin.file is None:
        return 3000 + origin.row
    if origin.file.endswith(".parquet"):
        return pq.read_table(origin.file)["n"][origin.row].as_py()
    line = Path(origin.file).read_text().splitlines()[origin.row]
    return json.loads(line)["n"] if line.startswith("{") else int(next(csv.reader([line]))[0])


def corpus(root, name, preprocess=(), **options):
    if name == "table":
        table = sources.Table({"n": range(3000, 3060)})
        return sources.Preprocess(table, preprocess) if preprocess else table
    return sources.Stream(
        root / name, columns=["n"], shuffle_buffer=16, preprocess=preprocess, **options
    )


def mix(root, preprocess=(), names=("jsonl", "csv", "parquet", "table")):
    return sources.Mix({name: corpus(root, name, preprocess) for name in names})


def packed(root, names=("jsonl", "csv", "parquet", "table"), split=True, **options):
    documents = mix(root, [sources.batched(tokenize)], names)
    return loader(sources.Pack(documents, 16, split=split), 4, **options)


def documents_in(batch):
    """Returns for each packed row the `n` of each of its documents."""
    rows = zip(batch["input_ids"].tolist(), batch["segment_ids"].tolist(), strict=True)
    by_segment = [dict(zip(segments, tokens, strict=True)) for tokens, segments in rows]
    return [[token // 100 for segment, token in row.items() if segment] for row in by_segment]


def stored_at(made, *arguments, **options):
    return [list(map(stored, row)) for row in made.origins(*arguments, **options)]


def test_origins_of_a_mix_of_all_formats(root):
    made = loader(mix(root), 8, last_batch="pad")
    made.set_epoch(1)
    states = [made.state_dict()]
    for batch in made:  # Which the questions do not disturb.
        states.append(made.state_dict())
        assert batch.step == len(states) - 2
        if batch.step % 13 == 0 or not batch.valid.all():
            expected = [
                [n] if valid else [] for n, valid in zip(batch["n"], batch.valid, strict=True)
            ]
            assert stored_at(made, 1, batch.step) == expected
            assert stored_at(made, 1, batch.step, states[batch.step // 2]) == expected
    names = {origin.source for (origin,) in made.origins(0, 0)}
    assert names == {"jsonl", "csv", "parquet", "table"}
    with pytest.raises(IndexError, match="Epoch 1 has no step"):
        made.origins(1, batch.step + 1)
    with pytest.raises(raydl.RaydlError, match="step 5, which lies after epoch 1, step 4"):
        made.origins(1, 4, states[5])


@pytest.mark.parametrize("split", [True, False])
def test_origins_through_pack_and_a_remix(root, split):
    before = packed(root, split=split)
    *_, batch = itertools.islice(before, 3)
    assert stored_at(before, 0, 2) == documents_in(batch)
    state = before.state_dict()

    after = packed(root, ("parquet", "jsonl"), split)
    after.load_state_dict(state, remix=True)
    fresh = packed(root, ("parquet", "jsonl"), split)
    first, _, third = itertools.islice(after, 3)
    assert stored_at(after, 0, 3) == documents_in(first)
    assert stored_at(fresh, 0, 5, state, remix=True) == documents_in(third)
    saved = after.state_dict()
    after.load_state_dict(saved)
    assert stored_at(fresh, 0, 6, saved) == documents_in(next(iter(after)))
    with pytest.raises(raydl.RaydlError, match="began with another mix"):
        after.origins(0, 1)


def test_origins_after_a_state_of_the_first_order(root):
    state = {**packed(root, split=False).state_dict(), "order_version": 1}
    made = packed(root, split=False)
    made.load_state_dict(state)
    made.set_epoch(1)
    for batch in itertools.islice(made, 2):
        assert stored_at(made, 1, batch.step) == documents_in(batch)


def padded_to_the_longest(rows):
    values = rows["n"].to_pylist()
    return {"value": [n + max(values) * 10_000 for n in values]}


def shuffled_with_noise(rows):
    rows = rows.take(np.random.permutation(len(rows)))
    return {"value": rows["n"], "noise": np.random.random(len(rows))}


def twice(rows):
    for n in rows["n"].to_pylist():
        yield from [{"value": n}] * (n % 3)


def with_noise(row):
    return {**row, "later": random.random() + np.random.random()}


FUNCTIONS = {
    "sorts": lambda rows: {"value": rows.sort_by([("n", "descending")])["n"]},
    "samples": lambda rows: rows.filter(np.random.random(len(rows)) < 0.8),
    "pads": padded_to_the_longest,
    "shuffles": shuffled_with_noise,
    "yields": twice,
}


@pytest.mark.parametrize("rows", [None, 7])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_batched_functions_neither_hide_nor_disturb_a_row(root, name, rows):
    def make(**options):
        functions = [sources.batched(lambda rows: rows), sources.batched(FUNCTIONS[name], rows)]
        return loader(corpus(root, "parquet", [*functions, with_noise]), 8, **options)

    def values(batch):
        return (batch.get("value", batch.get("n")) % 10_000).tolist()

    made = make()
    batches = list(made)
    assert stored_at(made, 0, 2) == [[n] for n in values(batches[2])]
    (origin,) = made.origins(0, 2)[5]
    for old, new in zip(batches, make(exclude=[origin]), strict=True):
        assert new.valid.tolist() == [n != stored(origin) for n in values(old)]
        assert all(torch.equal(old[name][new.valid], new[name][new.valid]) for name in old)
        assert stored(origin) not in values(new)


def test_a_function_that_merges_rows_gives_all_candidates_and_refuses_exclusion(root):
    def merge(rows):
        yield {"n": rows["n"][0].as_py(), "sum": pc.sum(rows["n"]).as_py()}

    source = corpus(root, "parquet", [sources.batched(merge, rows=3)])
    made = loader(source, 4)
    assert list(map(sum, stored_at(made, 0, 0))) == next(iter(made))["sum"].tolist()
    with pytest.raises(raydl.RaydlError, match="merges rows"):
        list(loader(source, 4, exclude=made.origins(0, 0)[0][1:2]))


def test_an_excluded_document_becomes_padding_and_nothing_else_changes(root):
    def document(row):
        tokens = tokens_of(row["n"])
        return {"input_ids": tokens, "weight": [t / 2 for t in tokens], "n": row["n"]}

    def make(**options):
        pack = sources.Pack(mix(root, [document], ("csv", "table")), 8, split=True, keep="n", pad=7)
        return loader(pack, 4, last_batch="pad", **options)

    origins = [origin for step in (0, 9) for row in make().origins(0, step) for origin in row][::2]
    gone = list(map(stored, origins))
    before = make()
    after = make(exclude=json.loads(json.dumps(origins)))
    padding = {"input_ids": 7, "labels": -100}
    for old, new in zip(before, after, strict=True):
        is_gone = torch.isin(old["input_ids"] // 100, torch.tensor(gone))
        for name in old.keys() - {"n"}:
            assert torch.equal(new[name], old[name].masked_fill(is_gone, padding.get(name, 0)))
        assert new["n"] == [[n for n in row if n not in gone] for row in old["n"]]
        assert torch.equal(old.valid, new.valid)
        assert old.global_size == new.global_size
        assert before.state_dict() == after.state_dict()
    assert not {*origins} & {origin for row in after.origins(0, 9) for origin in row}


def test_packs_within_other_streams_exclude_documents_and_not_their_rows(root):
    def make(**options):
        pack = sources.Pack(corpus(root, "parquet", [sources.batched(tokenize)]), 16)
        outer = sources.Preprocess(sources.Mix([pack]), [sources.batched(lambda rows: rows)])
        return loader(sources.Mix({"v1.5": outer}), 4, **options)

    (first, *others), *_ = make().origins(0, 0)
    assert first.source == "v1.5.0"
    batch = next(iter(make(exclude=[first])))
    assert batch.valid.all()
    assert documents_in(batch)[0] == list(map(stored, others)) != []


def test_flattened_leaves_excluded_documents_out_even_if_no_other_is_left(root):
    origins = packed(root).origins(0, 0)
    old = next(iter(packed(root, collate=collate.Flattened())))
    new = next(iter(packed(root, collate=collate.Flattened(), exclude=origins[1][:1])))
    is_left = old["input_ids"] // 100 != stored(origins[1][0])
    for name in ("input_ids", "labels", "position_ids"):
        assert torch.equal(new[name][0], old[name][is_left])
    everything = list(itertools.chain(*origins))
    empty = next(iter(packed(root, collate=collate.Flattened(), exclude=everything)))
    assert empty["labels"].tolist() == [[-100]]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_an_excluded_row_becomes_a_filler_of_another(root, kind):
    def make(**options):
        source = corpus(root, "jsonl") if kind == "stream" else corpus(root, "table")
        return loader(source, 9, last_batch="pad", **options)

    batches = list(make())
    origins = [row[0] for row in make().origins(0, 1) + make().origins(0, len(batches) - 1)[:2]]
    if kind == "stream":
        origins.append(Origin(0, str(root / "jsonl" / "0.jsonl"), 0))  # The usual filler.
    gone = {0, *map(stored, origins)}
    for old, new, *ranks in zip(
        batches, make(exclude=origins), *shards(make(exclude=origins), 3), strict=True
    ):
        assert numbers([new]) == [n for n in numbers([old]) if n not in gone]
        assert torch.equal(old["n"][new.valid], new["n"][new.valid])
        assert not gone & set(new["n"].tolist())
        assert torch.equal(torch.cat([rank["n"] for rank in ranks]), new["n"])
        assert new.global_size == new.valid.sum()
        assert {rank.global_size for rank in ranks} == {
            None if kind == "stream" else new.global_size
        }


def test_exclusion_keeps_the_micro_batches_and_tells_the_readers_the_size():
    options = {"exclude": [0, 1, 2], "micro_batch_size": 2, "meta": ["global_size"]}
    made = loader(sources.Table({"n": range(6)}), 6, **options)
    assert [batch["global_size"].tolist() for batch in made] == [[3, 3]] * 3


@pytest.mark.parametrize("is_stream", [False, True])
def test_no_partner_is_mixed_with_an_excluded_image(is_stream):
    images = np.arange(8, dtype=np.uint8).reshape(8, 1, 1, 1) * np.ones((3, 4, 4), np.uint8)
    table = sources.Table({"image": images, "label": range(8)})

    def make(**options):
        source = sources.Mix([table]) if is_stream else table
        return loader(source, 8, transform=[T.MixUp(num_classes=8)], **options)

    ((origin,), *_) = make().origins(0, 0)
    (old,) = make()
    (new,) = make(exclude=[origin])
    assert not new["label"][:, origin.row].any()
    assert new["label"][1].max() == 1
    assert torch.equal(old["image"][2:], new["image"][2:])
    alone = [next(iter(rank))["label"] for rank in shards(make(exclude=[origin]), 8)]
    assert torch.equal(torch.cat(alone), new["label"])


def test_bad_samples_can_be_excluded_and_excluded_ones_replace_none(tmp_path):
    source = sources.Function(lambda n: {"n": n + 0 // (n - 3)}, 8)
    assert sorted(numbers(loader(source, 4, exclude=[3]))) == [0, 1, 2, 4, 5, 6, 7]
    assert len(numbers(loader(sources.Mix([source]), 4, exclude=[Origin(0, None, 3)]))) == 7
    (batch,) = loader(source, 8, exclude=[4], on_error="replace", sampler=samplers.Sequential())
    assert batch["n"].tolist() == [0, 1, 2, 5, 5, 5, 6, 7]

    (tmp_path / "a.jsonl").write_text('{"n": 0}\n{"n"\n{"n": 2}\n')
    stream = sources.Stream(tmp_path, shuffle_buffer=0)
    assert numbers(loader(stream, 4, exclude=[Origin(0, "a.jsonl", 1)])) == [0, 2]


def test_an_origin_survives_moved_and_added_files_and_another_mix(root, tmp_path):
    made = loader(mix(root), 8)
    origin = next(origin for (origin,) in made.origins(0, 3) if origin.source == "jsonl")
    shutil.copytree(root, tmp_path / "moved")
    write_numbers(tmp_path / "moved" / "jsonl", [0, 0])
    others = mix(tmp_path / "moved", names=("jsonl",))
    found = numbers(loader(others, 8, exclude=[origin._asdict()]))
    assert sorted(found) == [n for n in range(120) if n != stored(origin)]


def test_lanes_that_begin_within_a_text_file_know_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("raydl.sources.stream.layout.SMALL_SOURCE_BYTES", 0)
    lines = [json.dumps({"n": n, "text": "é" * 100}) + "\n" * (1 + n % 2) for n in range(400)]
    (tmp_path / "a.jsonl").write_text("".join(lines))
    source = sources.Stream(tmp_path, columns=["n"], shuffle_buffer=8, lanes=4)
    first = numbers([next(iter(loader(source, 4)))])
    assert max(first) > 250
    assert stored_at(loader(source, 4), 0, 0) == [[n] for n in first]
    origins = [origin for (origin,) in loader(source, 4).origins(0, 0)]
    assert set(range(400)) - set(numbers(loader(source, 4, exclude=origins))) == set(first)


def test_indexed_sources_name_their_files(root):
    odd = sources.Parquet(root / "parquet", filter=pc.field("n").isin(range(2001, 2120, 3)))
    both = sources.Concat([corpus(root, "table"), odd])
    source = both.subset(range(50, len(both)))
    made = loader(source, 10)
    for batch in made:
        origins = [origin for (origin,) in made.origins(0, batch.step)]
        assert list(map(stored, origins)) == batch["n"].tolist()
        assert [origin.source for origin in origins] == batch["domain"].tolist()
        assert made.find(origins[3]) == made.find(batch.indices[3].item(), 0) == [(batch.step, 3)]
    assert numbers(loader(source, 10, exclude=origins)) == numbers(list(loader(source, 10))[:-1])


def test_each_worker_of_an_iterable_counts_its_own_rows():
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return ({"n": n} for n in range(worker.id, 20, worker.num_workers))

    source = sources.Iterable(Counting(), lanes=2, sharded=True)
    (origin,) = loader(source, 2).origins(0, 3)[1]
    assert origin == (0, "worker 1", 3)
    assert set(range(20)) - set(numbers(loader(source, 2, exclude=[origin]))) == {7}


def test_find_follows_repeats_and_a_new_batch_size():
    table = sources.Table({"n": range(20)})
    endless = loader(table, 8, sampler=samplers.Cycle(range(20)))
    places = [
        (b.step, at) for b in itertools.islice(endless, 9) for at in range(8) if b["n"][at] == 5
    ]
    assert endless.find(5, 0, steps=9) == places
    with pytest.raises(raydl.RaydlError, match="steps="):
        endless.find(5, 0)

    first = loader(table, 5)
    next(iter(first))
    second = loader(table, 3)
    second.load_state_dict(first.state_dict(), rebatch=True)
    for batch in second:
        assert second.find(batch.indices[0].item()) == [(batch.step, 0)]
        assert [row[0].row for row in second.origins(0, batch.step)] == batch.indices.tolist()


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ([Origin("web", "0.csv", 1)], "names the source 'web', but the sources are 'jsonl'"),
        ([Origin("csv", "9.csv", 1)], "names the file '9.csv'"),
        ([Origin("csv", None, 1)], "names the file None"),
        ([Origin("csv.inner", "0.csv", 1)], "no Mix or Concat"),
        ([Origin("table", None, 60)], "has only 60"),
        ([Origin("table", "0.csv", 1)], "has none"),
        ([Origin("csv", "0.csv", -1)], "at least 0"),
        (Origin("csv", "0.csv", 1), "must be a list"),
        ([[Origin("csv", "0.csv", 1)]], "is no Origin"),
        ([3], "A stream has no indices"),
    ],
)
def test_what_exclude_refuses_of_a_stream(root, exclude, message):
    with pytest.raises(raydl.RaydlError, match=message):
        loader(mix(root), 8, exclude=exclude)


@pytest.mark.parametrize(
    ("exclude", "message"), [([4], "has 4 samples"), ([True], "integer"), (range(4), "no sample")]
)
def test_what_exclude_refuses_of_indexed_data(exclude, message):
    with pytest.raises(raydl.RaydlError, match=message):
        loader(sources.Table({"n": range(4)}), 2, exclude=exclude)
