"""When lanes end, the others take their positions, and a mix reads its shortest source whole."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import sources
from raydl.streams.seating import Seating
from tests.helpers.streams import by_domain, numbers, stream, write_numbers
from tests.helpers.support import loader, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")


def sizes(batches):
    return [int(batch.valid.sum()) for batch in batches]


def seated(seating, step):
    period = seating.period_at(step)
    rows = period.rows_at(step)
    return [
        (run.position + n, run.lane, int(rows[run.lane]) + run.offset + n)
        for run in period.runs
        for n in range(run.length)
    ]


def test_the_example_of_the_seating():
    seating = Seating(8, 4, step=0, rows=[0] * 4)
    seating.note_ends({0: 3, 1: 8, 2: 6, 3: 4})
    lanes = ["".join("abcd"[lane] for _, lane, _ in seated(seating, step)) for step in range(4)]
    assert lanes == ["aabbccdd", "abbbccdd", "bbbcc", ""]


@given(
    totals=st.lists(st.integers(0, 60), min_size=1, max_size=9),
    extra=st.integers(0, 9),
    chance=st.randoms(use_true_random=False),
)
def test_every_row_is_seated_once_in_whatever_order_the_ends_are_learned(totals, extra, chance):
    batch_size = len(totals) + extra
    steps = range(sum(totals) // batch_size + 2)
    at_once, gradually = (Seating(batch_size, len(totals), 0, [0] * len(totals)) for _ in range(2))
    at_once.note_ends(dict(enumerate(totals)))
    for lane in chance.sample(range(len(totals)), len(totals)):
        gradually.period_at(chance.choice(steps))
        gradually.note_ends({lane: totals[lane]})
    batches = [seated(at_once, step) for step in steps]
    assert batches == [seated(gradually, step) for step in steps]
    assert list(map(len, batches[:-1])) == [
        *[batch_size] * (len(steps) - 2),
        sum(totals) % batch_size,
    ]
    assert all(len({position for position, _, _ in batch}) == len(batch) for batch in batches)
    rows = sorted((lane, row) for batch in batches for _, lane, row in batch)
    assert rows == [(lane, row) for lane, total in enumerate(totals) for row in range(total)]


def test_a_filter_that_empties_most_files_of_a_mixed_source_leaves_full_batches(tmp_path):
    few = sources.Stream(
        write_numbers(tmp_path / "a", [100] * 16),
        shuffle_buffer=64,
        preprocess=lambda row: row if row["n"] < 200 else None,
    )
    many = sources.Stream(write_numbers(tmp_path / "b", [200] * 16), shuffle_buffer=64)
    batches = list(loader(sources.Mix([few, many]), 32))
    assert set(sizes(batches[:-1])) == {32}
    seen = by_domain(batches)
    assert sorted(seen[0]) == list(range(200)) and abs(len(set(seen[1])) - 200) <= 4


def test_drop_loses_less_than_a_batch(tmp_path):
    keep = lambda row: row if row["n"] >= 400 or row["n"] % 50 == 0 else None  # noqa: E731
    folder = write_numbers(tmp_path, [100] * 16)
    batches = list(stream(folder, 32, {"last_batch": "drop"}, preprocess=keep))
    assert set(sizes(batches)) == {32}
    assert len(set(numbers(batches))) == 1208 // 32 * 32


@pytest.mark.parametrize("seed", range(10))
def test_the_shortest_source_is_read_whole_and_the_others_get_their_shares(tmp_path_factory, seed):
    chance = np.random.default_rng(seed)
    counts = [chance.integers(30, 120, chance.integers(4, 12)) for _ in range(2 + seed % 2)]
    tilt = [1, 1, 0.9, 0.3, 2][seed % 5]
    lanes = int(chance.choice([2, 4, 8]))
    parts = [
        sources.Stream(
            write_numbers(tmp_path_factory.mktemp("n"), own), shuffle_buffer=16, lanes=lanes
        )
        for own in counts
    ]
    totals = np.array(list(map(sum, counts)))
    weights = totals * [tilt, *[1] * (len(counts) - 1)]
    batches = list(loader(sources.Mix(parts, weights), 8))
    assert set(sizes(batches[:-1])) <= {8}
    seen = by_domain(batches)
    assert all(len(own) == len(set(own)) for own in seen.values())
    drawn = np.array([len(seen.get(domain, [])) for domain in range(len(counts))])
    due = weights * (totals / weights).min()
    assert (drawn == totals).any() and (tilt <= 1 or drawn[0] == totals[0])
    assert np.allclose(drawn, due, rtol=0.06, atol=2 * lanes)


@pytest.mark.parametrize(
    ("wrap", "policy"), [("nothing", "drop"), ("Pack", "partial"), ("Preprocess", "pad")]
)
def test_later_rounds_resume_anywhere(tmp_path, wrap, policy):
    def tokens(row):
        return {"input_ids": [row["n"]] * 2}

    write_numbers(tmp_path / "a", [12, 9, 11, 10])
    write_numbers(tmp_path / "b", [18, 21, 20, 23])

    def build():
        parts = [
            sources.Stream(tmp_path / name, shuffle_buffer=8, lanes=4, preprocess=tokens)
            for name in "ab"
        ]
        source = sources.Mix(parts, [42, 82])
        if wrap == "Pack":
            source = sources.Pack(source, 3)
        if wrap == "Preprocess":
            source = sources.Preprocess(source, [dict], shuffle_buffer=16)
        return loader(source, 4, last_batch=policy)

    made = build()
    rounds = [made.state_dict().get("round", 0) for _ in made]
    assert max(rounds) > 0
    last_steps = range(len(rounds) - 7, len(rounds) + 1)
    raydl.testing.check(build, steps=len(rounds) + 1, worlds=(4, 3), resume_at=last_steps)


@pytest.mark.parametrize("per_shard", [0, 2])
def test_lanes_that_end_make_no_reader_read_anything_twice(tmp_path, per_shard):
    def logged(row):
        with (tmp_path / "log").open("a") as log:
            print(row["n"], file=log)
        return row if row["n"] % 97 else 1 / 0

    folder = write_numbers(tmp_path / "data", np.arange(300, 332).tolist())
    loading = {"readers": raydl.Readers(per_shard=per_shard), "on_error": "replace"}
    with stream(folder, 16, loading, preprocess=logged, shuffle_buffer=64) as made:
        shard = made.shard(0, 1)
        (tmp_path / "log").write_text("")
        assert sorted(numbers(shard)) == [n for n in range(10_096) if n % 97]
        reads = Counter((tmp_path / "log").read_text().split())
        # With two readers, the one whose lanes end first goes on with some files of the other.
        assert reads.total() <= 10_096 + (4 * 332 if per_shard else 0)
        if not per_shard:
            assert shard.metrics()["bad_samples"] == 105


def test_a_collate_function_may_change_samples_that_are_taken_again():
    class Uneven:
        def __iter__(self):
            from torch.utils.data import get_worker_info

            worker = get_worker_info().id
            return ({"n": 100 * worker + n} for n in range(5 + 9 * worker))

    def pop(samples):
        return [sample.pop("n") for sample in samples]

    made = loader(sources.Iterable(Uneven(), lanes=3, sharded=True), 6, collate=pop)
    assert sorted(itertools.chain(*made)) == [*range(5), *range(100, 114), *range(200, 223)]


class Below:
    limit = 0

    def __call__(self, row):
        return row if row["n"] % 50 < self.limit else None


@pytest.mark.parametrize("world", [1, 2])
def test_an_epoch_that_is_read_again_has_the_rows_of_the_changed_filter(tmp_path, world):
    made = stream(write_numbers(tmp_path, [50] * 4), preprocess=(below := Below()), lanes=4)
    ranks = [made] if world == 1 else shards(made, world)
    for below.limit in (25, 45, 5):
        for rank in ranks:
            rank.set_epoch(0)
        seen = numbers(itertools.chain(*zip(*ranks, strict=True)))
        assert sorted(seen) == [n for n in range(200) if n % 50 < below.limit]


def test_a_state_after_a_batch_of_an_earlier_pass(tmp_path):
    made = stream(write_numbers(tmp_path, [3, 30, 8, 20]), lanes=4)
    batches = list(made)
    expected = made.state_dict(after=batches[-3])
    made.set_epoch(0)
    next(iter(made))
    assert made.state_dict(after=batches[-3]) == expected
    made.load_state_dict(expected)
    with pytest.raises(raydl.RaydlError, match="from before the loaded state"):
        made.state_dict(after=batches[0])
