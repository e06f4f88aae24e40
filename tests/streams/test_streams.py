import itertools
import json
import random
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from examples import next_item
from raydl import samplers, sources
from raydl import transforms as T
from raydl.streams.stages import shuffle
from testbed.writers import write_all, write_parquet
from tests.helpers.streams import numbers, side_by_side, split, stream, write_numbers
from tests.helpers.support import AUGMENT, IN_PROCESS, eventually, no_actors, rows, run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")


def not_thirds(row):
    return None if row["n"] % 3 == 0 else row


def sometimes(row):
    return {**row, "noise": np.random.rand()} if random.random() < 0.7 else None


@given(
    counts=st.lists(st.integers(0, 25), min_size=1, max_size=8),
    batch_size=st.integers(1, 7),
    lanes=st.integers(1, 4),
    buffer=st.sampled_from([0, 1, 10, 1000]),
    policy=st.sampled_from(["partial", "pad"]),
)
def test_each_survivor_once_and_a_resume_at_every_step(
    tmp_path_factory, counts, batch_size, lanes, buffer, policy
):
    folder = write_numbers(tmp_path_factory.mktemp("n"), counts)
    options = {"lanes": min(lanes, batch_size), "shuffle_buffer": buffer, "preprocess": not_thirds}
    made = stream(folder, batch_size, {"last_batch": policy}, **options)
    if sum(counts) < 2:
        with pytest.raises(raydl.errors.DataError, match="has no rows"):
            list(made)
        return
    steps = [(batch, json.loads(json.dumps(made.state_dict()))) for batch in made]
    batches = [batch for batch, _ in steps]
    assert sorted(numbers(batches)) == [n for n in range(sum(counts)) if n % 3]
    assert all(b.indices is None and b.global_size == b.valid.sum() for b in batches)
    sizes = [int(batch.valid.sum()) for batch in batches]
    assert sizes == sorted(sizes, reverse=True)
    assert all(len(b["n"]) == (batch_size if policy == "pad" else b.global_size) for b in batches)
    for number, (_, state) in enumerate(steps[:-1], 1):
        again = stream(folder, batch_size, {"last_batch": policy}, **options)
        again.load_state_dict(state)
        assert again.state_dict() == state
        assert list(map(rows, again)) == list(map(rows, batches[number:]))
    assert (steps[-1][1]["epoch"], steps[-1][1]["step"]) == (1, 0)


@pytest.mark.parametrize(
    ("repeat", "policy"), [(False, "partial"), (False, "pad"), (False, "drop"), (True, "partial")]
)
def test_the_one_rule_and_resuming_on_another_world(cluster, tmp_path, repeat, policy):
    folder = write_numbers(tmp_path, [30, 3, 17, 9, 0, 12, 25, 6])
    options = {"lanes": 4, "shuffle_buffer": 24, "preprocess": [sometimes], "repeat": repeat}
    expected = side_by_side([stream(folder, 8, {"last_batch": policy}, **options).iterator()], 24)
    assert len(expected) > 5
    seen = []
    for world, readers, steps in [(4, 0, 2), (2, 2 * (policy == "pad"), 2), (3, 0, 20)]:
        loading = {"last_batch": policy, "readers": raydl.Readers(per_shard=readers)}
        with stream(folder, 8, loading, **options) as made:
            seen += side_by_side(split(made, world), steps, seen and seen[-1][1])
    assert seen == expected
    eventually(no_actors)


@ray.remote(num_cpus=0, max_calls=1)
def train_under_all_reduce(shard, rendezvous):
    torch.distributed.init_process_group(
        "gloo", rendezvous, rank=shard.rank, world_size=shard.world_size
    )
    epochs = []
    for _ in range(2):
        epochs.append([])
        for batch in shard:
            torch.distributed.all_reduce(torch.ones(1))
            epochs[-1] += numbers([batch])
    return epochs


@pytest.mark.parametrize(("counts", "world", "lanes"), [([51], 2, None), ([90, 2, 11], 3, 3)])
def test_all_ranks_stop_together_and_nothing_is_duplicated(cluster, tmp_path, counts, world, lanes):
    with stream(write_numbers(tmp_path / "data", counts), 6, lanes=lanes) as made:
        ranks = ray.get(
            [
                train_under_all_reduce.remote(s, f"file://{tmp_path}/meet")
                for s in split(made, world)
            ],
            timeout=120,
        )
    for epoch in zip(*ranks, strict=True):
        assert all(epoch) and sorted(itertools.chain(*epoch)) == list(range(sum(counts)))


def test_every_pass_has_a_new_order_and_small_files_are_not_oversampled(tmp_path):
    folder = write_numbers(tmp_path, [40, 4, 4, 4, 4, 4, 4, 4])
    made = stream(folder, shuffle_buffer=16, repeat=True)
    passes = np.reshape(numbers(itertools.islice(made, 51)), (3, 68))
    assert (np.sort(passes) == np.arange(68)).all() and len(set(map(tuple, passes))) == 3
    assert next(iter(made)).step == 51
    with pytest.raises(TypeError, match="no len"):
        len(made)

    counts = Counter(numbers(itertools.islice(stream(folder, repeat=True, lanes=2), 3000)))
    assert max(counts.values()) < 1.2 * min(counts.values())


def test_overlap_gives_each_lane_all_files_in_its_own_order(tmp_path):
    made = stream(write_numbers(tmp_path, [5, 5]), shuffle_buffer=40, repeat=True, overlap=True)
    lanes = np.reshape(numbers(itertools.islice(made, 10)), (10, 4)).T
    assert (np.sort(lanes) == np.arange(10)).all() and len(set(map(tuple, lanes))) == 4


def test_default_lanes(tmp_path):
    def lanes(name, counts):
        return stream(write_numbers(tmp_path / name, counts), 64)._order.lanes

    assert [lanes("one", [9]), lanes("even", [9] * 33), lanes("uneven", [160] + [9] * 32)] == [
        1,
        8,
        2,
    ]


def test_an_abandoned_pass_starts_over_and_drop_leaves_out_the_short_batch(tmp_path):
    made = stream(write_numbers(tmp_path, [7, 3]))
    next(iter(made))
    assert numbers(made) == list(range(10))
    assert numbers(made.iterator().iter_torch_batches(drop_last=True)) == list(range(8))


def test_no_rows_are_reported_not_awaited(tmp_path):
    folder = write_numbers(tmp_path, [5, 5])
    with pytest.raises(raydl.RaydlError, match="preprocess drops everything"):
        next(iter(stream(folder, repeat=True, preprocess=lambda row: None)))
    with pytest.raises(raydl.RaydlError, match="preprocess keeps nothing"):
        list(stream(folder, preprocess=lambda row: None))
    with pytest.raises(ValueError, match="2 files leave some of 4 lanes.*overlap=True"):
        stream(folder, repeat=True, lanes=4)


def test_only_none_drops_a_row(tmp_path):
    folder = write_numbers(tmp_path, [4])
    (batch,) = stream(folder, preprocess=lambda row: row["n"] / 2)
    assert batch["item"].tolist() == [0, 0.5, 1, 1.5]
    assert len(next(iter(stream(folder, preprocess=lambda row: {}))).valid) == 4
    with pytest.raises(ValueError, match="returned False.*None to drop"):
        list(stream(folder, preprocess=lambda row: row["n"] > 1))


def test_batched_and_row_functions_in_one_chain(tmp_path):
    write_parquet(
        tmp_path / "day=3/a.parquet",
        {"n": range(20_000), "x": np.ones(20_000, "f")},
        row_group_size=9000,
    )
    even = sources.batched(lambda rows: rows.filter(pc.equal(pc.bit_wise_and(rows["n"], 1), 0)))
    for chain in ([even, not_thirds], [not_thirds, even]):
        batches = list(stream(tmp_path, 1000, preprocess=chain))
        assert numbers(batches) == [n for n in range(20_000) if n % 6 in (2, 4)]
        assert {len(batch["n"]) for batch in batches[:-1]} == {1000}
        assert batches[0]["x"].dtype == torch.float32 and batches[0]["day"][0] == 3


def test_a_user_s_reader_is_reopened_at_its_cursor_and_finished_files_are_left_alone(tmp_path):
    opened, faults = [], [130, 470]

    def read(file):
        opened.append(int(file.name[-9:-6]))
        for row in map(json.loads, file):
            if faults and row["n"] == faults[0]:
                raise ConnectionResetError(faults.pop(0))
            yield row

    made = stream(write_numbers(tmp_path, [200] * 4), 50, format=read)
    assert not opened
    steps = [(batch, made.state_dict()) for batch in made]
    assert numbers(batch for batch, _ in steps) == list(range(800))
    assert sorted(opened) == [0, 0, 0, 0, 1, 2, 2, 3]  # Two faults, and two probes of the start.
    for step, files in [(8, [2, 3]), (11, [2, 3]), (12, [3])]:
        opened.clear()
        made.load_state_dict(steps[step - 1][1])
        assert numbers(made) == list(range(50 * step, 800)) and opened == files


def test_images_with_transforms(photos, tmp_path):
    write_all(tmp_path, list(photos))
    made = stream(tmp_path / "parquet", 8, {"transform": AUGMENT, "last_batch": "pad"})
    same = raydl.Loader(
        photos,
        global_batch_size=8,
        transform=AUGMENT,
        sampler=samplers.Sequential(),
        readers=IN_PROCESS,
    )
    for batch, expected in zip(made, same, strict=True):
        assert len(batch["image"]) == 8 and batch["image"][batch.valid].equal(expected["image"])
    with pytest.raises(ValueError, match="no field 'image'.*'cls', 'jpg'"):
        stream(tmp_path / "tar", 8, {"transform": [T.Decode()]})


def test_a_different_stream_is_refused(tmp_path):
    folder = write_numbers(tmp_path, [9, 9])
    made = stream(folder)
    next(iter(made))
    for options, message in [
        ({"lanes": 2}, "lanes=1.*lanes=2"),
        ({"shuffle_buffer": 9}, "shuffle_buffer=0"),
    ]:
        with pytest.raises(raydl.StateMismatchError, match=message):
            stream(folder, **options).load_state_dict(made.state_dict())


def test_what_a_stream_cannot_do(tmp_path):
    folder = write_numbers(tmp_path, [3])
    for build, message in [
        (lambda: stream(folder, shuffle_buffer=True), "counts rows"),
        (lambda: stream(folder, overlap=True), "repeat=True"),
        (lambda: stream(folder, format="xml"), "'parquet'"),
        (lambda: stream(folder, 4, {"sampler": samplers.Shuffled()}), "no indices"),
        (lambda: stream(folder).plan(), "no indices"),
        (lambda: stream(folder, repeat=True).to_ray_dataset(), "endless"),
        (lambda: sources.Concat([sources.Stream(folder, shuffle_buffer=0)]), "with Mix"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            build()


@pytest.mark.slow
def test_the_next_item_example_survives_a_restart(cluster, tmp_path):
    folder = next_item.write_histories(tmp_path / "data")
    final = next_item.fit(next_item.make_loader(folder), str(tmp_path), crash_at=45)
    alone = next_item.make_loader(folder, readers=IN_PROCESS)
    list(itertools.islice(alone, next_item.STEPS))
    assert final["data"] == alone.state_dict() and len(final["losses"]) == next_item.STEPS
    assert final["losses"][-1] < final["losses"][0] / 3
    eventually(no_actors)


@pytest.mark.parametrize("bits", [64, 12])  # With few bits, hashes differ only in their low ones.
def test_a_window_is_in_the_order_of_its_hashes(bits):
    chance = np.random.default_rng(bits)
    for size in (1, 2, 255, 256):
        hashes = np.stack([np.unique(chance.integers(1 << bits, size=999, dtype="u8"))[:size]] * 3)
        hashes = chance.permuted(hashes, axis=1)
        assert np.array_equal(shuffle._argsort(hashes), np.argsort(hashes))


def test_torch_is_imported_only_by_a_function_and_is_seeded_even_then(tmp_path):
    script = """
import sys, raydl
def draw(row):
    if row["n"] < 5:
        return {"x": float("torch" in sys.modules)}
    import torch
    return {"x": torch.rand(()).item()}
rows = raydl.sources.Stream(sys.argv[1], shuffle_buffer=0, preprocess=draw, lanes=1)
made = raydl.Loader(rows, global_batch_size=2, readers=raydl.Readers(per_shard=0))
for _ in range(2):
    print([row["x"] for row in made.iterator().iter_rows()])
    made.set_epoch(0)
"""
    output = run_script(script, write_numbers(tmp_path, [5, 3]))
    first, second = map(json.loads, output.splitlines())
    assert first[:5] == [0] * 5 and second[:5] == [1] * 5
    assert first[5:] == second[5:] and len(set(first[5:])) == 3
