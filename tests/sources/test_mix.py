import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.sources.mix.shares import Shares
from testbed.writers import write_all, write_parquet
from tests.helpers.streams import by_domain, numbers, write_numbers
from tests.helpers.support import AUGMENT, check_resumes_anywhere, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")


def files(folder, counts, **options):
    return sources.Stream(write_numbers(folder, counts), **{"shuffle_buffer": 16, **options})


def table(count):
    return sources.Table({"n": np.arange(count)})


@given(
    weights=st.lists(st.floats(1e-4, 1), min_size=1, max_size=40),
    lanes=st.sampled_from([1, 2, 3, 8]),
)
def test_after_any_step_each_source_is_within_two_rows_a_lane(weights, lanes):
    counts = np.zeros((len(weights), 1500))
    for lane in range(lanes):
        shares = Shares(weights, lane, lanes)
        whole, later = shares.places(0, 1500), shares.places(777, 723)
        assert sorted(np.concatenate(whole)) == list(range(1500))
        for source, places in enumerate(whole):
            assert np.array_equal(places[places >= 777] - 777, later[source])
            counts[source, places] += 1
    due = np.outer(np.divide(weights, sum(weights)), np.arange(1, 1501) * lanes)
    assert np.abs(counts.cumsum(axis=1) - due).max() < 2 * lanes


def test_every_batch_has_the_shares_though_one_source_is_a_single_tiny_file(tmp_path):
    many = files(tmp_path / "a", [20] * 64, repeat=True)
    one = files(tmp_path / "b", [3], repeat=True)
    made = loader(sources.Mix([many, one], [7, 3]), 16)
    batches = list(itertools.islice(made, 100))
    assert made._order.lanes == 16 and batches[0].global_size == 16
    assert {int(batch["domain"].sum()) for batch in batches} == {4, 5}
    seen = by_domain(batches)
    assert len(set(seen[0])) > 0.95 * len(seen[0])
    assert max(Counter(seen[1]).values()) < 1.2 * len(seen[1]) / 3


@pytest.mark.parametrize("counts", [[200], [90, 10, 100], [3], [50] * 4])
def test_with_longest_every_row_comes_and_the_longest_comes_once(tmp_path, counts):
    write_parquet(tmp_path / "p/a.parquet", {"n": range(70)}, row_group_size=16)
    parts = [files(tmp_path / "a", [100] * 16), files(tmp_path / "b", counts), table(5)]
    made = loader(sources.Mix([*parts, sources.Parquet(tmp_path / "p")], until="longest"), 8)
    epochs = [by_domain(made), by_domain(made)]
    for seen in epochs:
        assert sorted(seen[0]) == list(range(1600))
        for domain, size in enumerate([sum(counts), 5, 70], 1):
            assert set(seen[domain]) == set(range(size)) and abs(len(seen[domain]) - 1600) <= 8
    assert epochs[0] != epochs[1]


def test_with_shortest_no_row_comes_twice(tmp_path):
    endless = files(tmp_path / "a", [100] * 16, repeat=True)
    seen = by_domain(loader(sources.Mix([endless, table(40), files(tmp_path / "b", [400])]), 8))
    assert sorted(seen[1]) == list(range(40))
    assert all(len(set(own)) == len(own) and 36 <= len(own) <= 44 for own in seen.values())


def test_lanes_that_share_a_file_preprocess_each_row_once(tmp_path):
    seen = []
    counted = files(tmp_path, [3000], lanes=8, preprocess=lambda row: seen.append(row["n"]) or row)
    made = loader(sources.Mix([counted]), 8)
    seen.clear()
    assert sorted(numbers(made)) == sorted(seen) == list(range(3000))


@pytest.mark.parametrize("until", ["shortest", "longest", "endless"])
def test_a_nested_mix_resumes_anywhere(tmp_path, until):
    def noisy(row):
        return {"n": row["n"] + 1000 * np.random.randint(9)} if row["n"] % 5 else None

    for name, counts in {"a": [9] * 16, "b": [31], "c": [7, 8]}.items():
        write_numbers(tmp_path / name, counts)

    def build():
        repeat = until == "endless"
        stream = partial(sources.Stream, shuffle_buffer=16, repeat=repeat)
        first = stream(tmp_path / "a", preprocess=noisy)
        inner = [stream(tmp_path / "b"), stream(tmp_path / "c") if repeat else table(23)]
        rule = "shortest" if repeat else until
        return loader(sources.Mix([first, sources.Mix(inner, [2, 1], "longest")], [3, 2], rule), 9)

    check_resumes_anywhere(build, 30, size=2000)


def test_stats_give_each_source_s_rows_and_passes(tmp_path):
    inner = sources.Mix([table(10), files(tmp_path / "b", [25], repeat=True)], until="longest")
    parts = [files(tmp_path / "a", [120]), table(9), inner, files(tmp_path / "c", [7], repeat=True)]
    made = loader(sources.Mix(parts, [2, 0, 1, 1], "longest"), 8)
    seen = by_domain(made)
    assert made.metrics()["sources"] == {
        "0": {"rows": 120, "passes": 1},
        "2.0": {"rows": pytest.approx(30, abs=3), "passes": pytest.approx(3, abs=1)},
        "2.1": {"rows": pytest.approx(30, abs=3), "passes": pytest.approx(3, abs=1)},
        "3": {"rows": len(seen[3]), "passes": -(-len(seen[3]) // 7)},
    }
    assert "Source 0    120 rows (50%), 1 pass\n" in made.stats() and 1 not in seen


def test_a_field_has_one_dtype_whichever_rows_a_rank_gets(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"n": np.arange(9, dtype="i2"), "x": np.ones(9, "f4")})
    rows = [{"n": n, "x": np.float64(0.1)} for n in range(9)]
    mix = sources.Mix([sources.Stream(tmp_path, shuffle_buffer=0), rows])
    kinds = {(batch["n"].dtype, batch["x"].dtype) for batch in loader(mix, 1)}
    assert kinds == {(torch.int64, torch.float64)}


def test_images_of_two_formats_and_a_bad_one_is_traced_to_its_file(photos, tmp_path):
    write_all(tmp_path, list(photos))
    keep = T.Select(["image", "label", "domain"])
    mix = sources.Mix([photos, sources.Stream(tmp_path / "parquet", shuffle_buffer=8)])
    batches = list(loader(mix, 4, transform=[keep, *AUGMENT]))
    labels = torch.cat([batch["label"] for batch in batches])
    assert batches[0]["image"].shape == (4, 3, 16, 16) and labels.bincount().tolist() == [
        24,
        18,
        10,
    ]

    write_parquet(tmp_path / "bad.parquet", {"image": [photos[0]["image"], b"no"], "label": [0, 0]})
    mix = sources.Mix([photos, sources.Stream(tmp_path / "bad.parquet", shuffle_buffer=0)])
    with pytest.raises(raydl.SampleError, match=r"Sample 1 \(.*bad.parquet"):
        list(loader(mix, 4, transform=[keep, *AUGMENT]))


def test_bad_samples_of_an_indexed_source_are_dropped_or_raised():
    source = sources.Function(lambda n: {"n": n + 0 // (n != 17)}, 600)
    with pytest.raises(raydl.SampleError, match="Sample 17 is bad: ZeroDivisionError"):
        list(loader(sources.Mix([source]), 8))
    build = lambda: loader(sources.Mix([source]), 100, on_error="replace")  # noqa: E731
    assert sorted(numbers(build())) == [n for n in range(600) if n != 17]
    check_resumes_anywhere(build, 7)


def test_another_mix_or_a_damaged_state_is_refused():
    made = loader(sources.Mix([table(50), table(60)], [0.7, 0.3]), 4)
    next(iter(made))
    state = made.state_dict()
    loader(sources.Mix([table(50), table(60)], [7, 3]), 4).load_state_dict(state)
    for other in ([table(50), table(60)], [1, 1]), ([table(50), table(61)], [7, 3]):
        with pytest.raises(raydl.StateMismatchError, match="source was Mix"):
            loader(sources.Mix(*other), 4).load_state_dict(state)
    for lane in ([0, [0, 0, 0, 0]], [0, 1, 2], [0, [0, 0, 0, "x"], [0, 0, 0, 0]]):
        with pytest.raises(raydl.StateMismatchError, match="lacks the cursors"):
            made.load_state_dict({**state, "lanes": [lane]})


def test_what_cannot_be_mixed(tmp_path):
    nothing = files(tmp_path, [4], preprocess=lambda row: None)
    for build, message in [
        (lambda: sources.Mix([]), "list of sources"),
        (lambda: sources.Mix([table(3)], [1, 2]), "2 weights for 1 sources"),
        (lambda: sources.Mix([table(3)], [0]), "above 0"),
        (lambda: sources.Mix([table(3)], [-1]), "A weight"),
        (lambda: sources.Mix([table(3)], [float("nan")]), "A weight"),
        (lambda: sources.Mix([table(3)], until="ever"), "'longest'"),
        (lambda: sources.Mix([table(3), []]), "no samples"),
        (lambda: list(loader(sources.Mix([[{"domain": "a.org"}]]), 1)), "source 0 has one"),
        (lambda: list(loader(sources.Mix([table(9), nothing], until="longest"), 1)), "no rows"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            build()
