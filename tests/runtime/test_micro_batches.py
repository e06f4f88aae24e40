"""Micro-batches, against the whole batches of the same loader without them."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from raydl.testing.copies import CopiesPool
from tests.helpers.support import encode, loader, photo, rows, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|fillers|max_tokens)")
NUMBERS = sources.Table({"n": np.arange(23)})
LENGTHS = [1 + n * n % 17 for n in range(23)]
SEQUENCES = [{"ids": np.full(length, n)} for n, length in enumerate(LENGTHS)]


def steps_of(batches):
    steps = [[]]
    for batch in batches:
        steps[-1].append(batch)
        if batch.ends_step:
            steps.append([])
    assert steps.pop() == []
    return steps


def real_rows(batches):
    return [row for batch in batches for row in rows(batch) if row[1]]


def with_readers(shard, count):
    """Its readers divide the lanes as processes would."""
    readers = raydl.Readers(per_shard=count, device="cpu")
    shard._consumer.spec = replace(shard._consumer.spec, readers=readers, pool_factory=CopiesPool)
    return shard


def stream(folder, lanes=4):
    for number, count in enumerate([9, 3, 6, 5]):
        lines = [json.dumps({"n": 10 * number + n}) for n in range(count)]
        (folder / f"{number}.jsonl").write_text("\n".join(lines))
    return sources.Stream(folder, shuffle_buffer=4, lanes=lanes)


def check(source, world, size, readers=0, **options):
    """Returns the rows in each micro-batch of each step of the first rank."""
    whole = shards(loader(source, 8, **options), world)
    cut = shards(loader(source, 8, micro_batch_size=size, **options), world)
    if readers:
        cut = [with_readers(shard, readers) for shard in cut]
    sizes = []
    for expected, shard in zip(whole, cut, strict=True):
        steps = steps_of(shard)
        for batch, parts in zip(expected, steps, strict=True):
            assert batch.ends_step
            assert real_rows(parts) == real_rows([batch])
            for part in parts:
                assert 1 <= len(part.valid) <= size
                for name in ("epoch", "step", "seed", "global_size"):
                    assert getattr(part, name) == getattr(batch, name)
        assert shard.state_dict() == expected.state_dict()
        assert shard.metrics()["samples"] == expected.metrics()["samples"]
        assert shard.metrics()["batches"] == sum(map(len, steps))
        sizes.append([[len(part.valid) for part in parts] for parts in steps])
    assert all(list(map(len, own)) == list(map(len, sizes[0])) for own in sizes)
    return sizes[0]


@pytest.mark.parametrize("last_batch", ["partial", "pad", "drop"])
@pytest.mark.parametrize(("world", "size"), [(1, 3), (1, 20), (2, 1), (3, 2), (4, 1)])
def test_the_parts_are_the_ranks_slice(tmp_path, world, size, last_batch):
    sizes = check(NUMBERS, world, size, last_batch=last_batch)
    made = loader(NUMBERS, 8, micro_batch_size=size, last_batch=last_batch)
    assert {len(shard) for shard in shards(made, world)} == {sum(map(len, sizes))}
    for readers in (0, 2):
        check(stream(tmp_path), world, size, readers, last_batch=last_batch)


def test_a_short_step_has_fewer_parts_and_no_filler():
    assert check(range(18), 1, 3) == [[3, 3, 2], [3, 3, 2], [2]]
    made = loader(range(18), 8, micro_batch_size=3)
    assert (len(made), made.batch_size, len(made.plan())) == (7, 3, 3)
    assert len(made.iterator().iter_batches(drop_last=True, batch_size=3)) == 6


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("last_batch", ["partial", "drop"])
def test_a_pack_knows_its_micro_batches(world, last_batch):
    made = loader(sources.Pack(SEQUENCES, 16, "ids"), 8, micro_batch_size=2, last_batch=last_batch)
    for shard in shards(made, world):
        assert len(shard) == len(list(shard))


@pytest.mark.filterwarnings("error")
def test_a_filler_that_no_label_masks_is_announced():
    second = shards(loader(range(3), 4, micro_batch_size=1), 2)[1]
    with pytest.warns(raydl.RaydlWarning, match="a micro-batch of rank 1, which gets a filler"):
        real, filler = second
    assert (real.valid.tolist(), filler.valid.tolist()) == ([True], [False])


@pytest.mark.parametrize("world", [1, 2])
def test_a_budget_is_divided_among_the_parts_which_are_padded_by_themselves(world):
    options = {"sampler": samplers.Bucketed(LENGTHS, max_tokens=68), "collate": collate.Padded()}
    seen = []
    for shard in shards(loader(SEQUENCES, 8, micro_batch_size=4 // world, **options), world):
        count = len(shard)
        batches = list(shard)
        assert count == len(batches)
        for batch in batches:
            lengths = [LENGTHS[index] for index in batch.indices]
            assert batch["ids"].shape == (len(lengths), max(lengths))
            assert batch["ids"].numel() <= 34 / world + max(lengths)
            seen += batch["ids"][batch.valid, 0].tolist()
    assert sorted(seen) == list(range(23))


def test_sequences_balanced_slices_and_bad_samples():
    check(NUMBERS, 2, 3, sampler=samplers.Bucketed(LENGTHS), slicing="balanced")
    options = {"sampler": samplers.Sequences([5, 1, 3, 2, 2, 4, 1, 1, 4], repeat=False)}
    sizes = check(NUMBERS, 2, 3, **options)
    assert len(loader(NUMBERS, 8, micro_batch_size=3, **options).shard(0, 2)) == 2 * len(sizes)
    fails_at_3 = T.Map(lambda row: {"n": 1 // (int(row["n"]) - 3)})
    check(NUMBERS, 1, 1, transform=[fails_at_3], on_error="replace")


@pytest.mark.parametrize("readers", [0, 2])
def test_images_that_are_mixed_across_parts(readers):
    table = sources.Table(
        {"image": [encode(photo(16, 16, n)) for n in range(12)], "label": [0] * 12}
    )
    steps = [T.Decode(), T.Normalize([0.5] * 3, [0.2] * 3), T.MixUp(num_classes=2)]
    source = sources.Preprocess(table, [lambda row: row])
    check(source, 1, 3, readers, transform=steps)


@pytest.mark.parametrize("kind", ["table", "stream"])
def test_a_state_within_a_step_begins_it_again_with_any_division(tmp_path, kind):
    source = NUMBERS if kind == "table" else stream(tmp_path)
    expected = [batch["n"].tolist() for batch in loader(source, 8)]
    made = loader(source, 8, micro_batch_size=3)
    saved = [(batch, made.state_dict()) for batch in made]
    for batch, state in saved[:-1]:
        assert made.state_dict(after=batch) == state
        resumed = loader(source, 8, micro_batch_size=2)
        resumed.load_state_dict(state)
        rest = [[n for part in parts for n in part["n"].tolist()] for parts in steps_of(resumed)]
        assert rest == expected[batch.step + batch.ends_step :]


def test_a_pass_that_is_left_within_a_step(tmp_path):
    made = loader(NUMBERS, 8, micro_batch_size=4)
    assert [next(iter(made)).epoch for _ in range(2)] == [0, 1]
    endless = loader(NUMBERS, 8, micro_batch_size=4, sampler=samplers.Cycle(range(23)))
    first = list(itertools.islice(endless, 3))
    assert next(iter(endless)).indices.equal(first[2].indices)


class Result:
    def __init__(self, samples):
        self.count = len(samples)


@pytest.mark.parametrize("kind", [dict, tuple, list, Result, torch.tensor])
def test_a_collate_functions_result_tells_where_the_step_ends(kind):
    def function(samples):
        return kind([("n", len(samples))] if kind is dict else [len(samples)])

    shard = loader(range(8), 8, micro_batch_size=3, collate=function).iterator()
    for batches in (shard, shard.iter_batches()):
        assert [batch.ends_step for batch in batches] == [False, False, True]


def test_the_other_ways_to_iterate():
    options = {"micro_batch_size": 2, "meta": ["ends_step"], "sampler": samplers.Sequential()}
    shard = loader(range(5), 4, **options).iterator()
    marks = [[False, False], [True, True], [True]]
    frames = shard.iter_batches(batch_format="pandas")
    assert [frame["ends_step"].tolist() for frame in frames] == marks
    assert [row["item"] for row in shard.iter_rows()] == list(range(5))
    doubled = shard.iter_torch_batches(
        collate_fn=lambda batch: {"n": torch.tensor(batch["item"]) * 2}
    )
    found = [(batch["n"].tolist(), batch.to("cpu").ends_step) for batch in doubled]
    assert found == [([0, 2], False), ([4, 6], True), ([8], True)]
    floats = shard.iter_torch_batches(dtypes={"item": torch.float32})
    assert [batch["item"].dtype for batch in floats] == [torch.float32] * 3


def test_an_error_comes_before_any_part_of_its_step():
    uneven = [{"ids": [0] * (1 + (n == 7))} for n in range(8)]
    made = loader(uneven, 4, micro_batch_size=2, sampler=samplers.Sequential())
    seen = []
    with pytest.raises(ArgumentError, match="sample 7"):
        for batch in made:
            seen += batch.indices.tolist()
    assert (seen, made.state_dict()["step"]) == ([0, 1, 2, 3], 1)
    with pytest.raises(ArgumentError, match="micro_batch_size"):
        loader(uneven, 4, micro_batch_size=0)


def test_num_steps_counts_global_batches():
    made = loader(range(10), 4, micro_batch_size=1)
    for batches in (made, made.shard(1, 2)):
        assert batches.num_steps() == sum(batch.ends_step for batch in batches) == 3
