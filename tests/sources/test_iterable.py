import copy
import gc
import itertools
import json
import os
import random
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from datasets.io.parquet import ParquetDatasetReader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import raydl
from raydl import sources
from testbed.writers import write_parquet
from tests.helpers.streams import numbers
from tests.helpers.support import check_resumes_anywhere, loader, rows, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")


class Ignorant(IterableDataset):
    def __iter__(self):
        return ({"n": n, "noise": torch.rand(2)} for n in np.random.permutation(300).tolist())


class Dividing(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for n in range(worker.id, 300, worker.num_workers):
            yield {"n": n, "noise": random.random()}


class Seeding(IterableDataset):
    def __iter__(self):
        return ({"n": n} for n in random.Random(get_worker_info().id).sample(range(300), 300))


class Logging(IterableDataset):
    def __iter__(self):
        self.name = f"{get_worker_info().id} of {get_worker_info().num_workers}"
        row = {"ones": torch.ones(2)}
        for row["n"] in range(300):
            yield row


class Stateful(IterableDataset):
    def __init__(self, wrap=int, is_late=False):
        self.next, self.wrap, self.is_late = 0, wrap, is_late

    def __iter__(self):
        while self.next < 1000:
            n = self.next
            os.environ.setdefault("FIRST_ROW", str(n))  # Copies of the dataset share little else.
            self.next += not self.is_late
            yield {"n": n}
            self.next += self.is_late

    def state_dict(self):
        return {"next": self.wrap(self.next)}

    def load_state_dict(self, state):
        self.next = int(state["next"])


@pytest.mark.parametrize("kind", [Ignorant, Dividing, Seeding, Logging])
@pytest.mark.parametrize("lanes", [None, 3])
def test_every_row_once_and_a_resume_anywhere(kind, lanes):
    source = sources.Iterable(kind(), lanes) if lanes else kind()
    assert sorted(numbers(loader(source, 42))) == list(range(300))
    check_resumes_anywhere(lambda: loader(source, 42), 10)
    assert get_worker_info() is None


def test_a_lane_has_the_rows_of_a_data_loader_s_worker():
    theirs = [row["n"] for row in DataLoader(Dividing(), batch_size=None, num_workers=2)]
    assert numbers(loader(sources.Iterable(Dividing(), lanes=2), 2)) == theirs


@pytest.mark.parametrize(
    ("dataset", "replays"),
    [(Stateful(), False), (Stateful(torch.tensor), True), (Stateful(is_late=True), True)],
)
def test_a_dataset_s_own_state_is_used_where_it_is_exact(dataset, replays, monkeypatch):
    made, again = loader(dataset, 100), loader(dataset, 100)
    list(itertools.islice(made, 7))
    again.load_state_dict(json.loads(json.dumps(made.state_dict())))
    monkeypatch.delenv("FIRST_ROW")
    assert numbers(again) == list(range(700, 1000))
    assert os.environ["FIRST_ROW"] == ("0" if replays else "640")


def own_state_is_exact(dataset):
    """After a `map`, the state of an older release of `datasets` skips the rest of a file."""
    first = copy.deepcopy(dataset)
    second = copy.deepcopy(dataset)
    remaining = iter(first)
    list(itertools.islice(remaining, 64))
    second.load_state_dict(first.state_dict())
    return list(second) == list(remaining)


class OneFileEach(IterableDataset):
    """It knows that there are three workers, so a trial takes it for one that does not divide."""

    def __iter__(self):
        first = 100 * get_worker_info().id
        return ({"n": n} for n in range(first, first + 100))


class LoggingAndShuffling(IterableDataset):
    """A trial takes it for one that divides."""

    def __iter__(self):
        self.name = f"{get_worker_info().id} of {get_worker_info().num_workers}"
        return ({"n": n} for n in np.random.permutation(300).tolist())


@pytest.mark.parametrize(
    ("kind", "sharded"),
    [(OneFileEach, True), (LoggingAndShuffling, False), (Dividing, True), (Dividing, False)],
)
def test_sharded_overrules_the_trial(kind, sharded):
    source = sources.Iterable(kind(), lanes=3, sharded=sharded)
    assert sorted(numbers(loader(source, 42))) == list(range(300))
    raydl.testing.check(loader(source, 42), steps=7, readers=(), worlds=[3], resume_at=[2, 6])


@pytest.mark.parametrize("kind", [Ignorant, Seeding, Logging])
def test_a_wrong_sharded_is_an_error(kind):
    with pytest.raises(raydl.RaydlError, match="sharded=True, but .* Set sharded=False"):
        list(loader(sources.Iterable(kind(), lanes=3, sharded=True), 42))


def test_rows_that_are_alike_are_no_sign_of_a_wrong_sharded():
    class Labels(IterableDataset):
        def __iter__(self):
            return ({"n": (n + get_worker_info().id) % 2} for n in range(100))

    assert len(numbers(loader(sources.Iterable(Labels(), lanes=2, sharded=True), 50))) == 200


def test_stated_arguments_spare_the_trials():
    class Unreachable(Stateful):
        def __iter__(self):
            raise MemoryError

    for options in ({"sharded": True}, {"stateful": True}):
        with pytest.raises(MemoryError):
            sources.Iterable(Unreachable(), lanes=2, **options)
    for value in (False, True):
        loader(sources.Iterable(Unreachable(), lanes=2, sharded=value, stateful=value), 2)


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: sources.Mix([source])])
def test_a_state_of_the_other_decision_is_refused_with_the_way_on(wrap):
    def build(sharded):
        return loader(wrap(sources.Iterable(Dividing(), lanes=2, sharded=sharded)), 10)

    saved = build(False)
    next(iter(saved))
    state = json.loads(json.dumps(saved.state_dict()))
    with pytest.raises(raydl.StateMismatchError, match=r"Dividing.*State sharded=False"):
        build(None).load_state_dict(state)
    resumed = build(False)
    resumed.load_state_dict(state)
    assert numbers(resumed) == numbers(build(False))[10:]
    del state["decisions"]  # As the release saved it.
    with pytest.raises(raydl.StateMismatchError, match="workers=1.*workers=2"):
        build(None).load_state_dict(state)


@pytest.mark.parametrize(
    ("when_saved", "when_loaded", "replays"),
    [(True, True, False), (None, False, True), (False, None, True), (False, True, True)],
)
def test_stateful_overrules_the_trial_and_keeps_the_order(
    when_saved, when_loaded, replays, monkeypatch
):
    made = loader(sources.Iterable(Stateful(), stateful=when_saved), 100)
    list(itertools.islice(made, 7))
    again = loader(sources.Iterable(Stateful(), stateful=when_loaded), 100)
    again.load_state_dict(made.state_dict())
    monkeypatch.delenv("FIRST_ROW")
    assert numbers(again) == list(range(700, 1000))
    assert os.environ["FIRST_ROW"] == ("0" if replays else "640")


def test_a_stated_stateful_saves_a_large_state_and_refuses_one_that_is_no_json():
    def saved_cursor(wrap, stateful):
        made = loader(sources.Iterable(Stateful(wrap), stateful=stateful), 100)
        next(iter(made))
        return made.state_dict()["lanes"][0]

    def padded(number):
        return " " * 20_000 + str(number)

    assert saved_cursor(padded, None) == [64, 1]
    assert saved_cursor(padded, True) == [64, 1, {"next": padded(64)}]
    with pytest.raises(raydl.RaydlError, match="JSON cannot keep"):
        saved_cursor(torch.tensor, True)
    with pytest.raises(TypeError, match="Ignorant lacks"):
        sources.Iterable(Ignorant(), stateful=True)
    with pytest.raises(TypeError, match="sharded must be True or False"):
        sources.Iterable(Ignorant(), sharded="yes")


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_streaming_hugging_face_dataset(tmp_path, monkeypatch, shuffles):
    pauses = []
    setting = "SLEEP_TIME_ON_THREADS_SHUTDOWN"
    monkeypatch.setattr(datasets.config, setting, 5, raising=False)  # Older releases never pause.
    clock = SimpleNamespace(sleep=pauses.append)
    monkeypatch.setattr(datasets.iterable_dataset, "time", clock, raising=False)
    for file in range(8):
        write_parquet(tmp_path / f"{file}.parquet", {"n": range(100 * file, 100 * file + 100)})
    dataset = ParquetDatasetReader(str(tmp_path / "*.parquet"), streaming=True).read()
    dataset = dataset.map(lambda row: {"twice": 2 * row["n"]})
    dataset = dataset.shuffle(seed=1, buffer_size=50) if shuffles else dataset
    source = sources.Iterable(dataset, lanes=2)
    made = loader(source, 160)
    epochs = [numbers(made), numbers(made)]
    assert all(sorted(epoch) == list(range(800)) for epoch in epochs)
    assert not shuffles or epochs[0] != epochs[1]
    state, resumed = loader(source, 80).state_dict(), []
    for world in (2, 1, 4) * 3:  # Its own state has parts that differ once it has been restored.
        ranks = shards(loader(source, 80), world)
        for shard in ranks:
            shard.load_state_dict(state)
        resumed += numbers([next(iter(shard)) for shard in ranks])
        state = ranks[0].state_dict()
    assert resumed == numbers(loader(source, 80))[:720]
    uses_own_state = not shuffles and own_state_is_exact(dataset)
    assert len(state["lanes"][0]) == (3 if uses_own_state else 2)
    assert sorted(numbers(loader(dataset, 64))) == list(range(800))
    whole = sources.Iterable(dataset, lanes=2, sharded=False, stateful=False)
    assert sorted(numbers(loader(whole, 400))) == list(range(800))
    gc.collect()
    assert not any(pauses) and getattr(datasets.config, setting) == 5


def test_in_a_mix_and_a_pack_and_in_reader_actors(cluster):
    class Documents(IterableDataset):
        def __iter__(self):
            return ({"input_ids": [n] * (n % 4)} for n in range(1, 500))

    wide = sources.Table({"input_ids": [[1000 + n] for n in range(4096)]})
    packed = sources.Pack(sources.Mix([Documents(), wide], [1, 8], "longest"), 64)
    here = list(loader(packed, 4))
    tokens = torch.cat([batch["input_ids"].ravel() for batch in here]).unique().tolist()
    assert tokens == [0, *(n for n in range(500) if n % 4), *range(1000, 5096)]
    with loader(packed, 4, readers=raydl.Readers(per_shard=1)) as made:
        assert list(map(rows, made)) == list(map(rows, here))


class Flaky(IterableDataset):
    def __init__(self, fault, flag):
        self.fault, self.flag = fault, flag

    def __iter__(self):
        for n in range(200):
            if n == 150 and not self.flag.exists():
                self.flag.touch()
                raise self.fault
            yield {"n": n}


def test_a_transient_error_is_retried_and_any_other_is_raised(tmp_path):
    assert numbers(loader(Flaky(ConnectionResetError, tmp_path / "a"), 50)) == list(range(200))
    with pytest.raises(raydl.RaydlError, match=r"Iterable\(Flaky\) failed: KeyError"):
        list(loader(Flaky(KeyError, tmp_path / "b"), 50))


def test_what_is_no_dataset():
    for dataset, message in [(iter([1]), "only once"), (7, "__iter__"), ("a.txt", "__iter__")]:
        with pytest.raises(TypeError, match=message):
            sources.Iterable(dataset)

    class Both(IterableDataset):
        __len__, __getitem__ = lambda self: 3, lambda self, index: index
        __iter__ = None

    assert len(loader(Both(), 1)) == 3


class SplitByRank(IterableDataset):
    def __init__(self, rank, world_size):
        self.rank = rank
        self.world_size = world_size

    def __iter__(self):
        return ({"n": n} for n in range(self.rank, 8, self.world_size))


def test_a_dataset_that_is_split_by_rank_is_refused():
    assert numbers(loader(sources.Iterable(SplitByRank(0, 1)), 4)) == list(range(8))
    with pytest.raises(raydl.RaydlError, match="one rank's share of 2"):
        sources.Iterable(SplitByRank(0, 2))
    whole = datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset()
    with pytest.raises(raydl.RaydlError, match="split_dataset_by_node"):
        sources.Iterable(split_dataset_by_node(whole, rank=0, world_size=2))
