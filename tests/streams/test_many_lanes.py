"""Streams with more lanes than files, or than 64."""

import gzip
import itertools
import json
import random
from collections import Counter

import pytest

import raydl
from raydl import sources
from raydl.formats.base import Stretch
from raydl.formats.options import Options
from raydl.formats.registry import open_format
from raydl.formats.text import json_lines
from raydl.storage.fetcher import Fetcher
from testbed.writers import write_parquet
from tests.helpers.streams import numbers, stream, write_numbers
from tests.helpers.support import check_resumes_anywhere, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|ranks share)")


@pytest.fixture
def small_stretches(monkeypatch):
    for module in ("layout", "files"):
        monkeypatch.setattr(f"raydl.sources.stream.{module}.SMALL_SOURCE_BYTES", 100)
    monkeypatch.setattr("raydl.sources.stream.files._FEWEST_BYTES_A_LANE", 50)
    monkeypatch.setattr("raydl.formats.text.format._BYTES_A_GRAIN", 7)
    monkeypatch.setattr("raydl.formats.text.offsets._BYTES_AT_ONCE", 23)


def lanes_of(made):
    next(iter(made))
    return len(made.state_dict()["lanes"])


@pytest.mark.parametrize("seed", range(12))
def test_stretches_have_each_line_once_and_know_its_number(tmp_path, small_stretches, seed):
    chance = random.Random(seed)
    texts = ["".join(chance.choices("aé漢😀 ", k=chance.choice([1, 2, 30]))) for _ in range(40)]
    ends = [*chance.choices(["\n", "\r\n", "\r"], k=39), chance.choice(["\n", "\r", ""])]
    content = "".join(map(str.__add__, texts, ends))
    (tmp_path / "a.txt").write_bytes(content.encode("utf-8-sig" if seed % 2 else "utf-8"))
    format = open_format(tmp_path / "a.txt", None, None, Options())
    (grains,) = format.grains()
    bounds = sorted({0, grains, *chance.sample(range(grains), grains * 2 // 3)})
    found = []
    for start, stop in itertools.pairwise(bounds):
        for parse in format.blocks_of(Stretch(0, 0, range(start, stop)), Fetcher(), 0):
            found += zip(*parse(), strict=True)
    assert [row["text"] for row, _ in found] == texts
    numbered = list(enumerate((given for _, given in found), 1))
    chance.shuffle(numbered)
    for number, given in numbered:
        assert format.true_number(0, given) == number
        assert given in format.given_numbers(0, number)
    assert format.given_numbers(0, 99) == [99]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "compressed without a suffix"])
def test_one_file_that_is_shuffled_fills_many_lanes(tmp_path, small_stretches, kind):
    if kind == "parquet":
        write_parquet(tmp_path / "a.parquet", {"n": list(range(300))}, row_group_size=9)
    else:
        path = write_numbers(tmp_path, [300]) / "000.jsonl"
    if kind.startswith("compressed"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert lanes_of(stream(tmp_path, 8, shuffle_buffer=32)) == 8
    assert sorted(numbers(stream(tmp_path, 8, shuffle_buffer=32))) == list(range(300))
    assert numbers(stream(tmp_path, 8)) == list(range(300))
    check_resumes_anywhere(lambda: stream(tmp_path, 8, shuffle_buffer=32), 12, (3,), size=2000)


def test_a_bad_row_in_a_stretch_has_its_true_line(tmp_path, small_stretches):
    lines = [json.dumps({"n": n}) for n in range(300)]
    lines[9] = ""
    lines[250] = "{"
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(raydl.SampleError) as caught:
        list(stream(tmp_path, 8, shuffle_buffer=32))
    assert caught.value.index == 251


def test_a_state_of_order_1_keeps_its_lanes_in_later_epochs(tmp_path, monkeypatch):
    write_numbers(tmp_path, [3] * 128)
    with monkeypatch.context() as released:
        released.setattr("raydl.streams.order.StreamOrder.latest_version", 1)
        old = stream(tmp_path, 128, shuffle_buffer=256)
        assert lanes_of(old) == 32
        state = old.state_dict()
        old.load_state_dict(state)
        expected = [numbers(old), numbers(old)]
    assert lanes_of(stream(tmp_path, 128, shuffle_buffer=256)) == 128
    resumed = stream(tmp_path, 128, shuffle_buffer=256)
    resumed.load_state_dict(state)
    assert [numbers(resumed), numbers(resumed)] == expected
    assert lanes_of(resumed) == 32


@pytest.mark.parametrize("kind", ["Stream", "Pack of Mix"])
def test_one_of_1024_ranks_works_on_its_share(tmp_path, kind):
    seen = []

    def tokenize(row):
        seen.append(row["n"])
        return {"input_ids": [int(row["n"])] * 1024}

    write_numbers(tmp_path / "web", [100] * 1024)
    source = sources.Stream(tmp_path / "web", shuffle_buffer=0, preprocess=tokenize, repeat=True)
    if kind == "Pack of Mix":
        write_numbers(tmp_path / "few", [500])
        few = sources.Stream(tmp_path / "few", shuffle_buffer=0, preprocess=tokenize, repeat=True)
        source = sources.Pack(sources.Mix([source, few], [9, 1]), 1024)
    rank = loader(source, 1024).shard(700, 1024)
    batches = iter(rank)
    next(batches)
    steps = 500
    seen.clear()
    assert len(list(itertools.islice(batches, steps))) == steps
    assert len(seen) <= 1.5 * steps


def test_an_indexed_source_gets_many_lanes_unless_its_rows_cost_nothing():
    table = sources.Table({"n": range(1 << 15)})
    assert lanes_of(loader(sources.Preprocess(table, lambda row: row), 256)) == 128
    assert lanes_of(loader(sources.Mix([table]), 256)) == 32


def test_the_lanes_of_a_mix_parse_a_small_source_once(tmp_path, monkeypatch):
    parsed = Counter()

    def parse_json(line):
        parsed[line] += 1
        return json.loads(line)

    def forget(row):
        return {"n": row.pop("n")}

    write_numbers(tmp_path / "web", [8] * 64)
    (tmp_path / "few.jsonl").write_text("".join(f'{{"n": {-n}}}\n' for n in range(1, 41)))
    paths = [tmp_path / "web", tmp_path / "few.jsonl"]
    parts = [sources.Stream(p, shuffle_buffer=0, repeat=True, preprocess=forget) for p in paths]
    batches = iter(loader(sources.Mix(parts), 16))
    next(batches)
    monkeypatch.setattr(json_lines, "parse_json", parse_json)
    found = numbers(itertools.islice(batches, 200))
    assert {n for n in found if n < 0} == set(range(-40, 0))
    assert not any("-" in line for line in parsed)
