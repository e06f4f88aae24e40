import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, ArgumentTypeError, TooManyBadSamples
from tests.helpers.support import check_resumes_anywhere, loader, shards
from tests.samplers.test_samplers import plan

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|[Bb]ad sample|[Rr]eplac)")

# Groups of 13, 10, 9 and 1. Neighbours in the source are of different groups.
IDS = np.array([*[0, 1, 2] * 9, 0, 1, 0, 3, 0, 0])


def rows_with_ids(bad=()):
    def row(index):
        if index in bad:
            raise ValueError("bad")
        return {"id": IDS[index]}

    return sources.Function(row, len(IDS), schema={"id": int})


def grouped(source=None, batch_size=4, **options):
    options.setdefault("sampler", samplers.Grouped(IDS))
    return loader(source or rows_with_ids(), batch_size, **options)


def by_step(made, world):
    """For each step: the groups of all rows on all ranks, and the indices of the valid ones."""
    steps = {}
    for shard in shards(made, world):
        for batch in shard:
            groups, valid = steps.setdefault(batch.step, (set(), []))
            groups.update(batch["id"].tolist())
            valid += np.asarray(batch.indices)[np.asarray(batch.valid)].tolist()
    return list(steps.values())


@given(st.lists(st.integers(-2, 6), min_size=1, max_size=200), st.integers(1, 20))
def test_every_sample_once_in_batches_of_one_group(ids, batch_size):
    sampler = samplers.Grouped(ids)
    ids = np.array(ids)
    sizes = np.unique(ids, return_counts=True)[1]
    for epoch in range(2):
        steps = plan(sampler, len(ids), batch_size, epoch)
        batches = list(steps)
        assert sorted(np.concatenate(batches)) == list(range(len(ids)))
        assert all(len(set(ids[batch])) == 1 for batch in batches)
        assert len(batches) == len(steps) == np.ceil(sizes / batch_size).sum()
        is_short = [len(batch) < batch_size for batch in batches]
        assert is_short == sorted(is_short)
        for step in {0, len(batches) // 2, len(batches) - 1}:
            assert steps[step].tolist() == batches[step].tolist()


def test_shuffles_within_and_across_groups():
    ids = np.repeat(np.arange(4), [4000, 2000, 1000, 1000])
    first, second = (list(plan(samplers.Grouped(ids), len(ids), 8, epoch)) for epoch in range(2))
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    groups = np.array([ids[batch[0]] for batch in first])
    for quarter in groups.reshape(4, -1):
        assert np.allclose(np.bincount(quarter) / len(quarter), [0.5, 0.25, 0.125, 0.125], atol=0.1)
    largest = np.concatenate([batch for batch in first if ids[batch[0]] == 0])
    assert abs(np.corrcoef(largest, np.arange(4000))[0, 1]) < 0.05


def test_strings_give_the_order_of_their_ranks():
    names = pa.array(np.array(["a", "b", "c", "d"])[IDS])
    by_name = grouped(sampler=samplers.Grouped(names)).plan()
    assert list(map(list, by_name)) == list(map(list, grouped().plan()))
    assert "Grouped(samples=33, groups=4)" in repr(by_name)
    rows = [line.split()[1] for line in repr(by_name).splitlines()[1:-1]]
    assert all(len(set(row)) == 1 for row in rows)


@pytest.mark.parametrize("world", [1, 3, 4])
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batch_size": 1}, {"slicing": "strided"}],
    ids=["plain", "micro", "strided"],
)
def test_fillers_are_of_their_batchs_group(world, last_batch, options):
    made = grouped(last_batch=last_batch, **options)
    for (groups, valid), planned in zip(by_step(made, world), made.plan(), strict=True):
        assert groups == {IDS[planned[0]]}
        assert sorted(valid) == sorted(planned)
    for shard in shards(made, world):
        assert len(shard) == len(list(shard))


def test_drop_leaves_out_each_groups_short_batch_and_moves_no_other():
    kept = np.flatnonzero(IDS != 3)
    options = {"source": rows_with_ids().subset(kept), "sampler": samplers.Grouped(IDS[kept])}
    dropping = grouped(last_batch="drop", **options)
    keeping = grouped(**options)
    assert (len(dropping), len(keeping)) == (7, 10)
    seen = set()
    for epoch in range(6):
        batches = [batch.indices.tolist() for batch in dropping]
        assert batches == list(map(list, dropping.plan(epoch)))
        assert batches == list(map(list, keeping.plan(epoch)))[:7]
        seen.update(*batches)
    assert seen == set(range(len(kept)))
    assert len(grouped(last_batch="drop", micro_batch_size=2, **options)) == 14
    assert len(list(keeping.iterator().iter_batches(drop_last=True))) == 7


def test_drop_is_refused_if_a_group_would_never_come():
    with pytest.raises(ArgumentError, match=r"1 of the 4 groups .* every epoch.* Group 3 has 1"):
        grouped(last_batch="drop")
    with pytest.raises(ArgumentError, match="out of every epoch"):
        list(grouped().iterator().iter_batches(drop_last=True))


class FirstSteps(samplers.Sampler):
    def __init__(self, inner):
        self.inner = inner

    def num_steps(self, epoch):
        return 7

    def batch(self, epoch, step):
        return self.inner.batch(epoch, step)


@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize("wrap", [lambda sampler: sampler, FirstSteps])
def test_stand_ins_are_of_the_same_group(world, wrap):
    bad = {0, 3, 7, 26, 28, 32}  # The last of each group is among them.
    excluded = {6, 10}  # These would be the stand-ins.
    sampler = wrap(samplers.Grouped(IDS))
    made = grouped(rows_with_ids(bad), sampler=sampler, on_error="replace", exclude=excluded)
    for (groups, valid), planned in zip(by_step(made, world), made.plan(), strict=True):
        assert groups == {IDS[planned[0]]}
        assert valid == [index for index in planned if index not in bad | excluded]
    assert not {index for batch in made for index in batch.indices.tolist()} & excluded


@pytest.mark.parametrize("how", ["bad", "excluded", "both"])
def test_a_group_without_a_usable_sample_still_gives_batches_of_one_group(how):
    lost = np.flatnonzero(IDS == 2).tolist()
    bad, excluded = {"bad": (lost, []), "excluded": ([], lost), "both": (lost[:4], lost[4:])}[how]
    made = grouped(rows_with_ids(bad), on_error="replace", exclude=excluded, max_error_rate=1)
    steps = by_step(made, 4)
    assert all(len(groups) == 1 for groups, _ in steps)
    assert sorted(index for _, valid in steps for index in valid) == [*np.flatnonzero(IDS != 2)]


def test_a_wholly_excluded_batch_is_filled_from_its_group():
    first = grouped().plan()[0]
    assert by_step(grouped(exclude=first), 2)[0] == ({IDS[first[0]]}, [])


def test_no_good_sample_at_all_is_an_error():
    with pytest.raises(TooManyBadSamples):
        list(grouped(rows_with_ids(range(len(IDS))), on_error="replace", max_error_rate=1))


def test_stand_ins_in_chunks_leap_within_the_group():
    ids = np.arange(90) % 3

    class Flaky(sources.Source):
        chunks = (60, 30)

        def __len__(self):
            return 90

        def __getitems__(self, indices):
            if indices[0] < 60:
                raise ValueError("a bad chunk")
            return {"id": ids[indices]}

    made = grouped(Flaky(), sampler=samplers.Grouped(ids), on_error="replace", max_error_rate=1)
    for (groups, _), planned in zip(by_step(made, 1), made.plan(), strict=True):
        assert groups == {ids[planned[0]]}


@pytest.mark.parametrize("mixing", [T.MixUp(num_classes=4), T.Mosaic(8)], ids=["mixup", "mosaic"])
def test_mixing_partners_are_of_the_same_group(mixing):
    def row(index):
        if index == 4:
            raise ValueError("bad")
        return {"image": np.full((8, 8, 3), 50 + 50 * IDS[index], np.uint8), "label": IDS[index]}

    source = sources.Function(row, len(IDS))
    made = grouped(source, transform=[mixing], last_batch="pad", on_error="replace", exclude=[8])
    for shard in shards(made, 3):
        for batch, planned in zip(shard, made.plan(), strict=True):
            assert set(batch["image"].unique().tolist()) - {0} == {50 + 50 * IDS[planned[0]]}


def test_resumes_at_every_step_on_any_number_of_ranks():
    check_resumes_anywhere(grouped, steps=14, worlds=(4, 3))


def test_states_refuse_other_groups_and_another_batch_size_within_an_epoch():
    made = grouped()
    next(iter(made))
    state = made.state_dict()
    with pytest.raises(raydl.StateMismatchError, match="sampler was Grouped"):
        grouped(sampler=samplers.Grouped(IDS[::-1])).load_state_dict(state)
    with pytest.raises(raydl.StateMismatchError, match="Grouped fills each batch from one group"):
        grouped(batch_size=6).load_state_dict(state, rebatch=True)
    list(made)
    larger = grouped(batch_size=6)
    larger.load_state_dict(made.state_dict(), rebatch=True)
    assert all(len(batch["id"].unique()) == 1 for batch in larger)


def test_it_takes_five_bytes_a_sample():
    sampler = samplers.Grouped(np.arange(100_000) % 40)
    assert len(pickle.dumps(sampler)) < 5.1 * 100_000


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: samplers.Grouped([]), ArgumentError, "empty"),
        (lambda: samplers.Grouped(["a", None]), ArgumentError, "missing"),
        (lambda: samplers.Grouped([0.75, 1.5]), ArgumentTypeError, "assign"),
        (lambda: samplers.Grouped([(8, 8), (8, 4)]), ArgumentError, "flat"),
        (lambda: grouped(rows_with_ids().subset([0, 1])), ArgumentError, "Grouped has 33 ids"),
        (lambda: samplers.Subset(samplers.Grouped(IDS)), ArgumentTypeError, "not Grouped"),
        (lambda: samplers.Cycle(samplers.Grouped(IDS)), ArgumentTypeError, "not Grouped"),
        (lambda: samplers.Repeated(samplers.Grouped(IDS)), ArgumentTypeError, "not Grouped"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
