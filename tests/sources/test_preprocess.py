"""Stages of a user's own: `Preprocess` on any source, and the same functions in a `Stream`."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import center_crop, pil_to_tensor

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from testbed.writers import write_parquet
from tests.helpers.release_cases import steps_of
from tests.helpers.streams import document, numbers, write_numbers
from tests.helpers.support import loader

STORED = Path(__file__).parents[1] / "fixtures" / "states_format_3_preprocess.json"
COUNT = 120


def several(row):
    """Yields none to three rows."""
    for copy in range(row["n"] % 4):
        yield {"n": int(row["n"]) * 10 + copy, "noise": random.random()}


def reversed_group(rows):
    return {"n": rows["n"].to_pylist()[::-1], "noise": np.random.rand(len(rows))}


EXPECTED = sorted(n * 10 + copy for n in range(COUNT) for copy in range(n % 4))
FUNCTIONS = [several, sources.batched(reversed_group, rows=7)]


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"n": n} for n in range(COUNT))


def table(start=0, stop=COUNT):
    return sources.Table({"n": np.arange(start, stop)})


def build(kind, folder, functions=FUNCTIONS):
    """Runs the functions on the numbers below `COUNT`, from one kind of source."""
    files = write_numbers(folder / "lines", [50, 0, 25, 45])
    if kind == "in a stream":
        return sources.Stream(files, shuffle_buffer=20, preprocess=functions, lanes=2)
    if kind == "nested":
        inner = sources.Preprocess(table(), functions[:1], 12, lanes=2)
        return sources.Preprocess(inner, functions[1:], 20)
    if kind == "mixed":
        halves = [sources.Preprocess(table(n, n + 60), functions, 20, lanes=2) for n in (0, 60)]
        return sources.Mix(halves, until="longest")
    if kind == "parquet":
        write_parquet(folder / "0.parquet", {"n": np.arange(COUNT)}, row_group_size=25)
    source = {
        "table": table,
        "dataset": lambda: [{"n": n} for n in range(COUNT)],
        "parquet": lambda: sources.Parquet(folder / "0.parquet"),
        "stream": lambda: sources.Stream(files, shuffle_buffer=16),
        "iterable": Counting,
        "mix": lambda: sources.Mix([table(0, 60), table(60)], until="longest"),
    }[kind]()
    return sources.Preprocess(source, functions, shuffle_buffer=20, lanes=2)


KINDS = ["table", "dataset", "parquet", "stream", "iterable", "mix", "in a stream", "nested"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_row_comes_once_on_any_world_and_after_any_resume(tmp_path, kind):
    made = loader(build(kind, tmp_path), 6)
    raydl.testing.check(made, steps=36, resume_at=[1, 2, 7, 16, 29])
    first, second = numbers(made), numbers(made)
    assert sorted(first) == sorted(second) == EXPECTED
    assert first != second


@pytest.mark.parametrize("kind", ["table", "in a stream", "mixed"])
def test_a_resume_at_every_step(tmp_path, kind):
    source = build(kind, tmp_path)
    made = loader(source, 12)
    steps = [(batch["noise"].tolist(), json.dumps(made.state_dict())) for batch in made]
    for number, (_, state) in enumerate(steps[:-1], 1):
        made.load_state_dict(json.loads(state))
        assert [batch["noise"].tolist() for batch in made] == [noise for noise, _ in steps[number:]]


@pytest.mark.parametrize("kind", ["table", "stream", "in a stream", "nested", "mixed"])
def test_stored_states_resume_in_the_same_order(tmp_path, kind):
    stored = json.loads(STORED.read_text())[kind]
    made = loader(build(kind, tmp_path), 6)
    made.load_state_dict(stored["state"])
    assert [digest for digest, _ in steps_of(made, 12)] == stored["next"]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_batched_function_gets_consecutive_rows_across_files(tmp_path, format):
    if format == "jsonl":
        write_numbers(tmp_path, [12, 11])
    for name, start, stop in [("0", 0, 12), ("1", 12, 23)] * (format == "parquet"):
        write_parquet(tmp_path / f"{name}.parquet", {"n": range(start, stop)}, row_group_size=5)
    group = sources.batched(lambda rows: {"group": [json.dumps(rows["n"].to_pylist())]}, rows=4)
    odd = lambda row: row if row["n"] % 2 else None  # noqa: E731
    rows = sources.Stream(tmp_path, shuffle_buffer=0, preprocess=[odd, group])
    groups = [json.loads(each) for batch in loader(rows, 2) for each in batch["group"]]
    assert groups == [[1, 3, 5, 7], [9, 11, 13, 15], [17, 19, 21]]


def test_a_group_keeps_the_stored_types_and_ends_with_its_pass(tmp_path):
    stored = pa.table(
        {"n": pa.array([1, None, 3], pa.int16()), "at": pa.array([1, 2, 3], "date32")}
    )
    write_parquet(tmp_path / "0.parquet", dict(zip(stored.column_names, stored, strict=True)))
    seen = []
    note = sources.batched(lambda rows: seen.append(rows) or {"size": [len(rows)]}, rows=2)
    rows = sources.Stream(tmp_path, shuffle_buffer=0, preprocess=note, repeat=True)
    assert next(iter(loader(rows, 4)))["size"].tolist() == [2, 1, 2, 1]
    assert pa.Table.from_batches(seen[:2]).to_pydict() == stored.to_pydict()


def test_records_that_differ_pass_through_a_group_unchanged(tmp_path):
    records = [{"x": 1}, {"x": 2.5, "city": "P"}, {"y": [1]}, {"x": 4}]
    for number, record in enumerate(records):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps({"args": record}))
    render = lambda rows: {"text": list(map(json.dumps, rows["args"].to_pylist()))}  # noqa: E731
    functions = [sources.batched(lambda rows: rows), sources.batched(render, rows=3)]
    (batch,) = loader(sources.Stream(tmp_path, shuffle_buffer=0, preprocess=functions), 4)
    assert list(map(json.loads, batch["text"])) == records


def test_a_packer_of_ones_own_keeps_every_token():
    documents = [document(number, number * 7 % 11) for number in range(1, 60)]

    def pack(rows):
        tokens = list(itertools.chain(*rows["input_ids"].to_pylist()))
        for start in range(0, len(tokens), 8):
            yield {"input_ids": (tokens[start : start + 8] + [0] * 8)[:8]}

    packed = sources.Preprocess(
        sources.Table({"input_ids": documents}), sources.batched(pack, rows=16), 8, lanes=2
    )
    made = loader(packed, 4)
    raydl.testing.check(made, steps=12)
    tokens = [token for batch in made for token in batch["input_ids"].flatten().tolist() if token]
    assert sorted(tokens) == list(itertools.chain(*documents))


def test_it_can_stand_before_and_after_a_pack():
    tokenize = lambda row: {"input_ids": document(int(row["n"]) + 1, 5)}  # noqa: E731
    shift = lambda row: {"x": row["input_ids"][:-1], "y": row["input_ids"][1:]}  # noqa: E731
    packed = sources.Pack(sources.Preprocess(table(0, 40), tokenize), 5)
    made = loader(sources.Preprocess(packed, shift, shuffle_buffer=8), 4)
    raydl.testing.check(made, steps=12)
    rows = sorted(row for batch in made for row in torch.cat([batch["x"], batch["y"]], 1).tolist())
    assert rows == [document(n, 5)[:-1] + document(n, 5)[1:] for n in range(1, 41)]


def test_without_functions_or_a_buffer_it_is_its_source(tmp_path):
    rows = sources.Stream(write_numbers(tmp_path, [30, 9, 21, 14]), shuffle_buffer=10, lanes=2)
    assert numbers(loader(sources.Preprocess(rows, []), 6)) == numbers(loader(rows, 6))


def test_the_buffer_parts_the_rows_that_one_row_gave():
    twice = lambda row: iter([row, row])  # noqa: E731

    def neighbours(buffer):
        found = numbers(loader(sources.Preprocess(table(), twice, buffer), 8))
        return sum(a == b for a, b in itertools.pairwise(found))

    assert neighbours(0) == COUNT
    assert neighbours(240) < 10


def test_a_generator_may_yield_the_same_objects_again():
    def growing(row):
        row["seen"] = []
        row["mask"] = np.zeros(3, int)
        for step in range(3):
            row["seen"].append(step)
            row["mask"][step] = 1
            yield row

    rows = loader(sources.Preprocess(table(0, 1), growing), 1)
    found = [(batch["seen"].tolist(), batch["mask"].sum().item()) for batch in rows]
    assert found == [([[0]], 1), ([[0, 1]], 2), ([[0, 1, 2]], 3)]


def test_a_function_cannot_change_the_users_dataset():
    dataset = [{"tokens": [n]} for n in range(4)]

    def with_eos(row):
        row["tokens"].append(0)
        return row

    assert next(iter(loader(sources.Preprocess(dataset, with_eos), 4)))["tokens"].shape == (4, 2)
    assert dataset == [{"tokens": [n]} for n in range(4)]


def test_two_stages_do_not_draw_the_same_numbers():
    inner = sources.Preprocess(table(), lambda row: {"a": random.random()})
    outer = sources.Preprocess(inner, lambda row: {**row, "b": random.random()})
    drawn = [each for batch in loader(outer, 8) for name in "ab" for each in batch[name].tolist()]
    assert len(set(drawn)) == 2 * COUNT


def test_transforms_are_stages(photos):
    def quarters(row):
        for part in row["pixels"].reshape(3, 4, 4, 16).swapaxes(0, 1):
            yield {"image": part, "label": row["label"]}

    functions = [T.Decode(), T.CenterCrop(16), T.Rename({"image": "pixels"}), quarters]
    made = loader(sources.Preprocess(photos, functions, 16), 8, transform=T.RandomHorizontalFlip(1))
    found = Counter(each.numpy().tobytes() for batch in made for each in batch["image"])
    crops = [center_crop(pil_to_tensor(Image.open(path)), 16) for path in photos.paths]
    parts = [part.flip(-1) for crop in crops for part in crop.split(4, dim=1)]
    assert found == Counter(part.contiguous().numpy().tobytes() for part in parts)


def test_random_transforms_in_a_stream_resume(tmp_path):
    class Noise(T.Transform):
        def __call__(self, sample, rng):
            return {**sample, "noise": rng.random()}

    files = write_numbers(tmp_path, [20, 20])
    rows = sources.Stream(files, shuffle_buffer=8, preprocess=[Noise(), several, Noise()], lanes=2)
    made = loader(rows, 6)
    raydl.testing.check(made, steps=12)
    noise = [each for _ in range(2) for batch in made for each in batch["noise"].tolist()]
    assert len(set(noise)) == len(noise) == 120


def test_a_bad_row_is_named_and_what_it_yielded_is_left_out(tmp_path):
    def fails_midway(row):
        yield row
        if row["n"] == 7:
            raise ValueError("no such user")

    source = sources.Stream(write_numbers(tmp_path, [5, 5]), shuffle_buffer=0)
    rows = sources.Preprocess(source, [fails_midway, T.Select(["n"])])
    with pytest.raises(raydl.SampleError, match="no such user") as raised:
        list(loader(rows, 2))
    assert (Path(raised.value.file).name, raised.value.index) == ("001.jsonl", 3)
    made = loader(rows, 2, on_error="replace", max_error_rate=0.5)
    assert numbers(made) == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert made.metrics()["bad_samples"] == 1


@pytest.mark.parametrize("last", [lambda row: None, sources.batched(lambda rows: None, rows=3)])
def test_an_endless_stream_of_which_nothing_is_kept_is_an_error(tmp_path, last):
    endless = sources.Stream(write_numbers(tmp_path, [20]), shuffle_buffer=0, repeat=True)
    with pytest.raises(DataError, match="drops everything"):
        next(iter(loader(sources.Preprocess(endless, last), 2)))


def test_a_long_run_of_dropped_rows_is_no_error(tmp_path):
    endless = sources.Stream(write_numbers(tmp_path, [3000]), shuffle_buffer=0, repeat=True)
    rare = sources.Preprocess(endless, lambda row: row if row["n"] == 2999 else None)
    assert next(iter(loader(rare, 2)))["n"].tolist() == [2999, 2999]


def test_a_mix_is_counted_through_the_functions():
    def counts(source):
        made = loader(source, 8)
        list(made)
        return {name: own["rows"] for name, own in made.metrics()["sources"].items()}

    twice = lambda row: iter([row, row])  # noqa: E731
    first = sources.batched(lambda rows: rows[:1], rows=4)
    mix = sources.Mix([table(0, 30), table(30, 40)], [3, 1])
    assert counts(sources.Preprocess(mix, twice)) == {"0": 60, "1": 20}
    assert counts(sources.Preprocess(mix, first)) == {"0": 30, "1": 10}
    parts = [sources.Preprocess(table(0, 40), first), sources.Preprocess(table(0, 5), twice)]
    assert counts(sources.Mix(parts)) == {"0": 10, "1": 10}


def test_keys_that_only_some_rows_have_keep_one_type(tmp_path):
    lines = [{"n": n, "score": n} if n % 5 else {"n": n} for n in range(20)]
    (tmp_path / "0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    source = sources.Stream(tmp_path, shuffle_buffer=0)
    rows = sources.Preprocess(source, T.Rename({"score": "y"}))
    assert {batch["y"].dtype for batch in loader(rows, 2)} == {torch.float64}


def test_a_state_notices_other_functions():
    def state_of(factor, rows=4):
        scale = lambda row: {"n": row["n"] * factor}  # noqa: E731
        made = loader(sources.Preprocess(table(), [scale, sources.batched(lambda r: r, rows)]), 8)
        next(iter(made))
        return made, made.state_dict()

    made, _ = state_of(2)
    made.load_state_dict(state_of(2)[1])
    with pytest.raises(raydl.StateMismatchError, match="gives other rows"):
        made.load_state_dict(state_of(3)[1])
    with pytest.raises(raydl.StateMismatchError, match=r"rows=\[5\]"):
        made.load_state_dict(state_of(2, rows=5)[1])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sources.Preprocess(table(), ["n"]), ArgumentTypeError, "must hold functions"),
        (lambda: sources.Preprocess(table(), T.Decode), ArgumentTypeError, r"Write Decode\("),
        (lambda: sources.Preprocess(table(), [], True), ArgumentTypeError, "counts rows"),
        (lambda: sources.batched(len, rows=0), ArgumentError, "rows"),
        (lambda: sources.batched(4), ArgumentTypeError, "takes a function"),
        (lambda: sources.Preprocess(table(), T.MixUp(num_classes=2)), ArgumentError, "loader's"),
        (lambda: sources.Preprocess(table(), T.Decode(boxes="b")), ArgumentError, "binds labels"),
        (lambda: sources.Preprocess(table(), lambda row: [row, row]), ArgumentError, "yield them"),
        (lambda: sources.Preprocess([(1, 2)], sources.batched(len)), ArgumentTypeError, "tuples"),
        (
            lambda: sources.Preprocess(sources.Iterable(Counting(), lanes=2), [], lanes=3),
            ArgumentError,
            "State it once",
        ),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        list(loader(make(), 2))
