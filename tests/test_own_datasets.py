"""A team's own dataset behaves as it does in a DataLoader."""

import copy
import pickle
import random
import sqlite3
import threading
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from raydl.core import changes
from raydl.errors import ArgumentError
from raydl.storage import pickling

HERE = raydl.Readers(per_shard=0)
Pair = namedtuple("Pair", "x valid")


@dataclass
class Record:
    ids: list


def load(dataset, size=4, readers=HERE, **options):
    options.setdefault("sampler", None if isinstance(dataset, Rows) else samplers.Sequential())
    return raydl.Loader(dataset, global_batch_size=size, readers=readers, **options)


def items(batches):
    return [value for batch in batches for value in batch["item"].tolist()]


def travelled(value):
    return pickle.loads(pickling.dumps(value))


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


VALUES = [
    Record([1]),
    pd.Series({"a": 1}),
    None,
    [1, 2],
    [torch.ones(2), "a"],
    Pair(1, 2),
    torch.ones(2),
    "text",
    OrderedDict(a=UserDict(b=1)),
    {"item": 3},
]


@pytest.mark.parametrize(
    "wrap", [list, Rows, lambda v: sources.Function(v.__getitem__, 10).subset(range(10))]
)
def test_collate_gets_what_the_dataset_returned(wrap):
    def describe(samples):
        return [(type(sample), repr(sample)) for sample in samples]

    assert list(load(wrap(VALUES), collate=describe)) == list(
        DataLoader(VALUES, 4, collate_fn=describe)
    )


def test_collate_may_work_in_place():
    def collate(samples):
        return [(first.pop("label"), second.ids.pop()) for first, second in samples]

    loader = load([({"label": 1}, Record([2]))], collate=collate)
    assert list(loader) == list(loader) == [[(1, 2)]]


def test_a_batch_of_namedtuples_keeps_their_names():
    (batch,) = load([Pair(1, 5), Pair(2, 6)])
    for each in (batch, batch.to("cpu"), copy.copy(batch), travelled(batch)):
        assert isinstance(each, Pair) and isinstance(each, raydl.TupleBatch)
        assert [each.x.tolist(), each.valid.tolist()] == [[1, 2], [5, 6]]
        assert each.indices.tolist() == [0, 1]


DRAWS = {
    "generator": (np.random.default_rng, lambda rng: rng.random()),
    "state": (np.random.RandomState, lambda rng: rng.rand()),
    "pcg state": (lambda: np.random.RandomState(np.random.PCG64()), lambda rng: rng.rand()),
    "python": (random.Random, lambda rng: rng.random()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
}


class Noise:
    def __init__(self, kind, lazy=False):
        self.make, self.draw = DRAWS[kind]
        self.rng = None if lazy else self.make()

    def __len__(self):
        return 8

    def __getitem__(self, _):
        self.rng = self.rng or self.make()
        return self.draw(self.rng)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("lazy", [False, True])
def test_held_generators_draw_alike_on_any_number_of_ranks(kind, lazy):
    def build():
        return load(Subset(ConcatDataset([Noise(kind, lazy)]), range(8)), 8)

    loader = build()
    first, second = items(loader), items(loader)
    assert len({*first, *second}) == 16
    assert items(build().shard(0, 2)) + items(build().shard(1, 2)) == first


def test_generators_of_functions_are_seeded_and_given_back(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 4)

    def run():
        rng = np.random.default_rng()
        before = rng.bit_generator.state
        rows = sources.Stream(
            tmp_path / "a.jsonl", shuffle_buffer=0, preprocess=lambda _: {"a": rng.random()}
        )
        step = T.Map(lambda row: {**row, "b": rng.random()})
        batches = list(
            load(rows, sampler=None, transform=step, collate=lambda s: (s, rng.random()))
        )
        assert rng.bit_generator.state == before
        return batches

    assert run() == run()


def test_a_global_generator_stays_the_global_one():
    assert travelled(random.randint).__self__ is random.randint.__self__


def write_scans(path):
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(8) * 2
    return path


class Scans:
    def __init__(self, path, mode=None):
        self.path = path
        self.file = mode and h5py.File(path, mode)
        self.x = mode and self.file["x"]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
            self.x = self.file["x"]
        return self.x[index]


class Database:
    def __init__(self):
        self.is_open = False
        self.connections = {}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if not self.is_open:
            self.connections["main"] = sqlite3.connect(":memory:")
            self.is_open = True
        return self.connections["main"].execute("select ?", (index,)).fetchone()[0]

    def __call__(self, sample):
        return self[int(sample["item"])]


def test_a_look_at_a_sample_leaves_a_lazy_dataset_unopened():
    both = sources.Concat([Database(), Subset(Database(), [3])])
    loader = load(both, transform=[T.Map(Database()), T.Cast("int32", field="item")])
    assert items(travelled(loader)) == [0, 1, 2, 3, 3]


def test_the_error_names_what_cannot_travel():
    dataset = Database()
    dataset.connections = {"owner": dataset, "guard": threading.Lock()}
    with pytest.raises(ArgumentError, match=r"Subset.dataset.connections\['guard'\], a lock,"):
        pickle.dumps(load(Subset(dataset, [0])))


class Growing:
    def __init__(self):
        self.epoch = -1
        self.size = 0
        self.labels = np.zeros(4, int)
        self.calls = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.calls += 1

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.epoch + self.size + self.labels[index]

    def __call__(self, sample):
        return sample["item"] + 10 * self.epoch


def test_set_epoch_is_called_on_datasets_and_transforms():
    loader = load(Subset(Growing(), [0]), transform=T.Map(Growing()))
    assert [items(loader) for _ in range(3)] == [[0], [11], [22]]


def test_the_scripts_own_epoch_wins():
    dataset = Growing()
    loader = load(dataset)
    next(iter(loader))
    for epoch in (0, 1):
        dataset.set_epoch(epoch)
        assert items(loader) == [epoch] * 4
    assert dataset.calls == 3


def test_another_length_is_an_error():
    loader = load([1, 2])
    loader.dataset.append(3)
    with pytest.raises(ArgumentError, match="had 2 samples .* now has 3"):
        list(loader)


def test_a_changed_iterable_is_copied_again():
    loader = load(Rows([1, 2]))
    shard = travelled(loader.iterator())
    for each in (loader, shard):
        assert items(each) == [1, 2]
        each.dataset.rows = [3]
        assert items(each) == [3]


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (list(range(999)), lambda long: long.__setitem__(500, -1)),
        (dict.fromkeys(range(999)), lambda long: long.update({5: 1})),
        (np.zeros((9, 9)).T[::2], lambda array: array.__setitem__((2, 2), 1)),
        (torch.zeros(3), lambda tensor: tensor.add_(1)),
        (pd.DataFrame({"a": ["x"], "b": [1.0]}), lambda t: t.__setitem__("a", ["y"])),
        ({1}, lambda some: some.add(2)),
    ],
)
def test_changes_in_place_are_noticed(value, change):
    held = [Record([value, float("nan")])]
    before = changes.Snapshot(held)
    assert not changes.Snapshot(held).changes_since(before)
    change(value)
    assert changes.Snapshot(held).changes_since(before)


def test_an_attribute_is_not_taken_for_a_global_of_its_name():
    script = {"size": 1}
    exec("def by_attribute(row): return row.size\ndef by_global(row): return size", script)
    functions = [script["by_attribute"], script["by_global"]]
    before = changes.Snapshot(functions)
    script["size"] = 2
    assert [number for number, _ in changes.Snapshot(functions).changes_since(before)] == [1]


def test_changes_reach_readers_in_other_processes(cluster, monkeypatch):
    from raydl.runtime import prefetcher

    opened = []
    open_pool = prefetcher.open_pool
    monkeypatch.setattr(prefetcher, "open_pool", lambda spec: opened.append(1) or open_pool(spec))
    with load(Subset(Growing(), range(4)), 2, raydl.Readers(per_shard=1)) as loader:
        shard = travelled(loader.iterator())  # As in a Ray Train worker.
        dataset = shard.dataset.dataset
        assert [items(shard), items(shard)] == [[0] * 4, [1] * 4]
        dataset.size = 100
        assert items(shard) == [102] * 4
        dataset.set_epoch(7)
        assert items(shard) == items(shard) == [107] * 4
        assert len(opened) == 1
        dataset.labels[3] = 1
        assert items(shard) == [107, 107, 107, 108]
        shard.close()


def test_hdf5_files_reach_readers_in_other_processes(cluster, tmp_path):
    modes = ("r", "r+", None)
    scans = [Scans(write_scans(tmp_path / f"{mode}.h5"), mode) for mode in modes]
    scans[2][0]
    with load(sources.Concat(scans), 8, raydl.Readers(per_shard=1)) as loader:
        assert items(loader) == list(range(0, 16, 2)) * 3


def test_dataset_and_batch_size(photos):
    dataset = [1, 2]
    assert load(dataset).dataset is dataset and load(photos).dataset is photos
    assert load(dataset, 6).batch_size == 6


def test_by_epoch(photos):
    steps = [T.Decode(), T.ByEpoch({2: T.Resize((6, 6)), 0: [T.RandomResizedCrop(4)]})]
    loader = load(photos, 13, transform=steps)
    sizes = [{batch["image"].shape[-1] for batch in loader} for _ in range(4)]
    assert sizes == [{4}, {4}, {6}, {6}]
    with pytest.raises(ArgumentError, match="add 0: "):
        T.ByEpoch({1: []})


def test_a_substitute_takes_the_steps_of_its_epoch():
    source = sources.Function(lambda index: 1 // index, 2)
    step = T.ByEpoch({0: [], 1: T.Map(lambda sample: sample["item"] + 10)})
    loader = load(source, transform=step, on_error="replace")
    assert [items(loader), items(loader)] == [[1, 1], [11, 11]]
