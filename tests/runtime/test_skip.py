"""`skip(n)` gives the batches that a loop would get if it threw `n` steps away."""

import itertools
import json

import pytest

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from tests.helpers.streams import numbers, write_numbers
from tests.helpers.support import loader, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|ranks share)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("numbers"), [9, 14, 5, 12, 3, 11, 10, 6])


@pytest.fixture(params=["indexed", "cycle", "stream", "endless", "mix"])
def make(request, folder):
    def made(**options):
        table = sources.Table({"n": range(70)})
        if request.param == "indexed":
            return loader(table, 8, **options)
        if request.param == "cycle":
            return loader(table, 8, sampler=samplers.Cycle(range(70)), **options)
        repeat = request.param == "endless"
        source = sources.Stream(folder, shuffle_buffer=16, lanes=4, repeat=repeat)
        return loader(
            sources.Mix([source, table]) if request.param == "mix" else source, 8, **options
        )

    return made


def run(batches):
    """Yields the steps of pass after pass."""
    for _ in range(99):
        for batch in batches:
            yield batch.epoch, batch.step, numbers([batch])


def take(steps, count):
    return list(itertools.islice(steps, count))


def test_before_in_and_across_passes(make):
    expected = {name: take(run(make(last_batch=name)), 32) for name in ("partial", "drop")}
    for last_batch, before, skipped in [
        ("partial", 0, 0),
        ("partial", 0, 9),
        ("partial", 2, 1),
        ("partial", 9, 2),
        ("drop", 0, 8),
        ("drop", 3, 18),
    ]:
        wanted = expected[last_batch]
        made = make(last_batch=last_batch)
        steps = run(made)
        assert take(steps, before) == wanted[:before]
        made.skip(skipped)
        state = json.loads(json.dumps(made.state_dict()))
        assert take(steps, 10) == wanted[before + skipped :][:10]

        resumed = make(last_batch=last_batch)
        resumed.load_state_dict(state)
        resumed.skip(1)
        resumed.skip(1)
        resumed.set_epoch(resumed.state_dict()["epoch"])
        assert take(run(resumed), 3) == wanted[before + skipped + 2 :][:3]


def test_all_ranks_alike(make):
    def together(ranks):
        for steps in zip(*map(run, ranks), strict=True):
            yield steps[0][:2], sorted(n for *_, own in steps for n in own)

    expected = take(together([make()]), 20)
    ranks = shards(make(), 3)
    steps = together(ranks)
    take(steps, 2)
    for rank in ranks:
        rank.skip(11)
    assert take(steps, 7) == expected[13:]


def test_it_transforms_and_collates_nothing(make):
    seen = []

    def noted(sample):
        seen.append(sample)
        return sample

    made = make(transform=[T.Map(noted)], collate=noted)
    seen.clear()
    made.skip(12)
    assert not seen


def test_a_rank_reads_only_its_own_lanes(folder):
    seen = set()

    def noted(row):
        seen.add(row["n"])
        return row

    source = sources.Stream(folder, shuffle_buffer=8, lanes=4, repeat=True, preprocess=[noted])
    rank = loader(source, 8).shard(1, 4)
    seen.clear()
    rank.skip(2)
    assert 0 < len(seen) <= 26  # Its two largest files.


def test_passes_skip_by_their_own_last_batch():
    shard = loader(sources.Table({"n": range(10)}), 4).iterator()
    shard.iter_batches(drop_last=True).skip(3)
    assert (shard.epoch, shard.step) == (1, 1)


def test_only_whole_steps_forwards():
    made = loader(sources.Table({"n": range(32)}), 4, micro_batch_size=2)
    with pytest.raises(raydl.RaydlError, match="at least 0"):
        made.skip(-1)
    batches = iter(made)
    next(batches)
    with pytest.raises(raydl.RaydlError, match="after a batch with ends_step"):
        made.skip(1)
    next(batches)
    made.skip(2)
    assert [batch.step for batch in take(batches, 3)] == [3, 3, 4]


@pytest.mark.ray
def test_with_readers_that_work_ahead(folder):
    source = sources.Stream(folder, shuffle_buffer=16, lanes=4)
    expected = take(run(loader(source, 8)), 30)
    with loader(source, 8, readers=raydl.Readers(per_shard=2)) as made:
        steps = run(made)
        for start in (0, 6, 12, 18):
            assert take(steps, 2) == expected[start : start + 2]
            made.skip(4)
        assert take(steps, 6) == expected[24:]
