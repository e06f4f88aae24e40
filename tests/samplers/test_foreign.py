"""Other projects' samplers and datasets."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import raydl
from raydl import sources
from raydl.samplers import replay
from tests.helpers.sampler_cases import SIZE, case, noisy
from tests.helpers.support import global_batches, loader, shards


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def test_torch_s_own_order_is_kept_over_epochs():
    def build():
        return data.RandomSampler(range(10), generator=torch.Generator().manual_seed(3))

    made, reference = loader(range(10), 4, sampler=build()), data.BatchSampler(build(), 4, False)
    expected = [list(reference) for _ in range(3)]
    assert len(made) == 3 and [indices(made) for _ in range(3)] == expected
    assert [b.tolist() for b in loader(range(10), 4, sampler=build()).plan(2)] == expected[2]


def test_each_batch_is_sliced_as_it_comes():
    batches = [[0, 1], [2, 3, 4, 5, 6], [7], [8, 9, 0]]
    ranks = shards(loader(range(10), 5, sampler=batches), 2)
    assert [[row[0] for row in step[2]] for step in global_batches(ranks)] == batches
    with pytest.raises(ValueError, match="5 indices, but global_batch_size is 2"):
        list(loader(range(10), 2, sampler=batches))


class Rotating(data.Sampler):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 99  # Wrong, as in some published samplers.

    def __iter__(self):
        return iter(np.roll(range(4), -self.epoch))


def test_set_epoch_reaches_a_wrapped_sampler_and_len_is_true():
    made = loader(range(4), 2, sampler=data.BatchSampler(Rotating(), 2, False))
    assert len(made) == 2
    assert [indices(made) for _ in range(2)] == [[[0, 1], [2, 3]], [[1, 2], [3, 0]]]


def test_reset_begins_each_later_epoch():
    made = case("stepwise")
    assert [[step[0] for step in indices(made)] for _ in range(2)] == [[0] * 4, [1] * 4]


class Forever:
    def __iter__(self):
        while True:
            yield random.randrange(1000)


def test_an_endless_torch_sampler(monkeypatch):
    monkeypatch.setattr(replay, "_STEPS_KEPT_IF_ENDLESS", 10)
    made = loader(range(1000), 2, sampler=Forever())
    with pytest.raises(TypeError, match="endless"):
        len(made)
    assert [next(iter(made)).step for _ in range(2)] == [0, 1]
    played = list(itertools.islice(made.plan(), 13_000))
    after_playing = made.plan(1)[0].tolist()
    for step in (12_999, 5, 12_500):
        assert made.plan()[step].tolist() == played[step].tolist()
    assert loader(range(1000), 2, sampler=Forever()).plan(1)[0].tolist() == after_playing


def test_the_sampler_is_copied_when_the_loader_is_built():
    batches = [[1, 2]]
    made = loader(range(4), 2, sampler=batches)
    batches[0] = [3, 0]
    assert indices(made) == [[1, 2]]


class Having:
    def __init__(self, length=8, **attributes):
        vars(self).update(attributes, length=length, itself=self)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(range(self.length))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sampler: sampler,
        lambda sampler: data.BatchSampler(sampler, 2, False),
        lambda sampler: Having(_inner=Having(parts=[data.BatchSampler(sampler, 2, False)])),
    ],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda world: data.DistributedSampler(range(8), num_replicas=world, rank=0),
        lambda world: Having(num_replicas=world),
        lambda world: Having(_world_size=np.int64(world), _rank=0),
        lambda world: Having(8 // world, world_size=world),
        lambda world: Having(num_processes=world, process_index=0),
    ],
)
def test_a_sampler_for_one_of_several_ranks_is_refused(build, wrap):
    with pytest.raises(ValueError, match="=2, .*a second time.*leave out the sharding"):
        loader(range(8), 2, sampler=wrap(build(2)))
    assert sorted(np.ravel(list(loader(range(8), 2, sampler=wrap(build(1))).plan()))) == [*range(8)]


def test_a_world_size_that_shards_nothing_is_fine():
    dataset = data.Subset(range(8), range(8))
    dataset.world_size, dataset.rank = 2, 0
    for sampler in (Having(world_size=2), data.RandomSampler(dataset)):
        assert len(loader(range(8), 2, sampler=sampler)) == 4


def test_a_sampler_must_be_picklable():
    with pytest.raises(TypeError, match="picklable"):
        loader(range(8), 2, sampler=(index for index in range(8)))


def test_ranks_agree_because_the_sampler_runs_once(cluster, tmp_path):
    class Unseeded:
        def __iter__(self):
            with open(tmp_path / "runs", "a") as log:
                print(os.getpid(), file=log)
            return iter(np.random.default_rng().permutation(24))

    with loader(range(24), 6, sampler=Unseeded()) as made:
        ranks = made.streaming_split(3)
        for _ in range(3):
            assert [len(shard) for shard in ranks] == [4] * 3
            seen = [row[0] for step in global_batches(ranks) for row in step[2]]
            assert sorted(seen) == list(range(24))
    (pid,) = set((tmp_path / "runs").read_text().split())
    assert int(pid) != os.getpid()


@pytest.mark.parametrize("name", ["uneven", "torch", "custom"])
def test_the_caller_s_generators_are_left_alone(name):
    def draws(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return noisy(0)["noise"].tolist()

    assert draws(lambda: list(case(name))) == draws(lambda: None)


def test_every_sample_has_randomness_of_its_own():
    made = case("sequential")
    noise = torch.cat([batch["noise"] for _ in range(2) for batch in made])
    assert len(set(noise.ravel().tolist())) == 2 * SIZE * 3


def test_a_torch_dataset_gives_what_a_data_loader_gives():
    dataset = data.TensorDataset(torch.rand(10, 3), torch.arange(10), torch.ones(10, 2).bfloat16())
    ours = loader(dataset, 4, sampler=raydl.samplers.Sequential())
    for batch, expected in zip(ours, data.DataLoader(dataset, 4), strict=True):
        assert isinstance(batch, tuple) and batch.valid.all()
        torch.testing.assert_close(list(batch), expected)


def test_a_function_source():
    source = sources.Function(lambda index: {"x": 1 / (3 - index), "name": f"n{index}"}, 5)
    assert source[-1] == {"x": -1, "name": "n4"}
    assert source.subset([4, 0]).column("name").tolist() == ["n4", "n0"]
    with pytest.raises(raydl.SampleError, match="Sample 3 is bad: ZeroDivisionError") as caught:
        list(loader(source, 5))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    for wrong in ("photos/", iter([1]), {"x": [1]}):
        with pytest.raises(TypeError, match="source"):
            loader(wrong, 1)
