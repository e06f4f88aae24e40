"""Memory maps travel as paths."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from ray import cloudpickle

import raydl
from raydl import sources
from raydl import transforms as T
from tests.helpers.support import loader, rows

VALUES = np.arange(1 << 19, dtype=np.int32).reshape(-1, 1024)


class Rows:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return {"x": np.array(self.array[index])}


class Own(Rows, sources.Source):
    pass


def arrow_file(mapped):
    path = str(mapped.filename) + ".arrow"
    table = pa.table({"x": VALUES.ravel()[: 1 << 17]})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    return pa.ipc.open_file(pa.memory_map(path)).read_all()


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a map.npy", VALUES)
    return tmp_path / "a map.npy"


@pytest.mark.parametrize(
    "build",
    [
        Rows,
        Own,
        lambda mapped: Rows(np.asarray(mapped)[:100:-1, 5::2]),
        lambda mapped: Own(mapped.T).subset([3, 1]),
        lambda mapped: torch.utils.data.TensorDataset(torch.from_numpy(mapped[7:])),
        lambda mapped: sources.Function(lambda index: mapped[index].sum(), 9),
        lambda mapped: sources.Table({"x": mapped[3:], "y": mapped.ravel()[:509]}),
        lambda mapped: sources.Table(arrow_file(mapped)),
        lambda mapped: sources.Mix([Rows(mapped)]),
    ],
)
@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_loaders_and_shards_stay_small(path, build, dumps):
    made = loader(build(np.load(path, mmap_mode="r+")), 8)
    expected = rows(next(iter(made.iterator())))
    for value in (made, made.iterator()):
        assert len(pickled := dumps(value)) < 40_000
        assert rows(next(iter(pickle.loads(pickled)))) == expected


def test_contents_travel_where_the_file_does_not_hold_them(path):
    private, deleted = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    private[0] = -1
    changed = pickle.dumps(sources.Table({"x": private}))
    path.unlink()
    assert set(pickle.loads(changed)[0]["x"]) == {-1}
    assert pickle.loads(pickle.dumps(sources.Table({"x": deleted})))[1]["x"][0] == 1024


def test_a_missing_or_changed_file_is_named(path):
    pickled = pickle.dumps(loader(Rows(np.load(path, mmap_mode="r")), 8))
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(raydl.errors.FileChangedError, match="a map.npy has changed"):
        pickle.loads(pickled)
    path.unlink()
    with pytest.raises(raydl.errors.PathError, match="a map.npy is missing on node"):
        pickle.loads(pickled)


def test_a_reader_maps_the_file_and_shares_other_arrays(cluster, path):
    mapped, plain = np.load(path, mmap_mode="r"), VALUES.copy()

    def look(sample):
        with open("/proc/self/maps") as maps:
            return {**sample, "maps": "a map.npy" in maps.read(), "own": plain.flags.writeable}

    options = {"transform": T.Map(look), "readers": raydl.Readers(per_shard=1)}
    with loader(Rows(mapped), 8, **options) as made:
        batch = next(iter(made))
    assert np.array_equal(batch["x"], VALUES[batch.indices])
    assert batch["maps"].all() and not batch["own"].any()
