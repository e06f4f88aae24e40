"""Replicas on one node share their readers."""

import json
import pickle

import numpy as np
import pytest
from ray import cloudpickle

import raydl
from raydl import transforms as T
from raydl.runtime.replicas import likeness, shelf
from tests.helpers.streams import split, stream, write_numbers
from tests.helpers.support import AUGMENT, loader, rows, run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
TWO = {"readers": raydl.Readers(per_shard=2), "replicas": 2}
COUNTS = [30, 3, 17, 9, 0, 12, 25, 7]


class Large:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": np.full(10_000, index, np.float32)}


@pytest.fixture(autouse=True)
def as_if_in_processes(monkeypatch):
    monkeypatch.setattr(shelf, "_is_another_process_of_this_user", lambda connection: True)
    monkeypatch.setattr(shelf, "PATIENCE", 0.5)


def spoil(batch):
    seen = rows(batch)
    for value in batch.values():
        value.zero_()
    return seen


def builders(photos, folder):
    def numbers(policy="partial", **options):
        def build(**more):
            loading = {"last_batch": policy, **more}
            return stream(folder, 8, loading, lanes=4, shuffle_buffer=24, **options)

        return build

    return {
        "photos": lambda **more: loader(photos, 8, transform=AUGMENT, **more),
        "large": lambda **more: loader(Large(), 4, **more),
        "plain": lambda **more: loader(raydl.sources.Table({"n": np.arange(99)}), 4, **more),
        "partial": numbers(),
        "pad": numbers("pad"),
        "drop": numbers("drop"),
        "endless": numbers(repeat=True),
    }


def steps_of(shard, count):
    while True:
        for batch in shard:
            yield spoil(batch), batch.global_size, shard.state_dict()
            if not (count := count - 1):
                return


@pytest.mark.parametrize("kind", ["photos", "large", "plain", "partial", "pad", "drop", "endless"])
def test_one_set_of_readers_gives_each_replica_its_own_copy(world, photos, tmp_path, kind):
    build = builders(photos, write_numbers(tmp_path, COUNTS))[kind]
    expected = list(steps_of(build().iterator(), 30))
    with build(**TWO) as made:
        pair = split(made, 2)
        for taken in zip(*(steps_of(shard, 30) for shard in pair), expected, strict=True):
            assert taken[0] == taken[1] == taken[2]
        for shard in pair:
            shard.load_state_dict(expected[3][2])
        for taken in zip(*(steps_of(shard, 5) for shard in pair), expected[4:9], strict=True):
            assert taken[0] == taken[1] == taken[2]
        assert len(world.processes) == 2
        assert "from a replica" in pair[1].stats()
        for shard in pair:
            shard.load_state_dict(expected[3][2])
            shard.skip(2)
        assert [next(steps_of(shard, 1)) for shard in pair] == [expected[6]] * 2
        assert len(world.readers()) == 2


@pytest.mark.parametrize("kind", ["large", "partial"])
@pytest.mark.parametrize("trouble", ["keeper lags", "visitor lags", "keeper closes"])
def test_a_replica_out_of_step_reads_for_itself(world, photos, tmp_path, kind, trouble):
    build = builders(photos, write_numbers(tmp_path, COUNTS))[kind]
    expected = list(steps_of(build().iterator(), 70))
    with pytest.MonkeyPatch.context() as patch, build(**TWO) as made:
        patch.setattr(shelf, "_MOST_ENTRIES", 4)
        pair = split(made, 2)
        keeper, visitor = (steps_of(shard, 70) for shard in pair)
        taken = {keeper: [], visitor: []}
        turns = [keeper, visitor] * 2
        if trouble == "keeper closes":
            turns += [None, *[visitor] * 68]
        else:
            ahead, behind = (visitor, keeper) if trouble == "keeper lags" else (keeper, visitor)
            turns += [ahead] * 14 + [behind] * 14 + [keeper, visitor] * 54
        for turn in turns:
            if turn:
                taken[turn].append(next(turn))
            else:
                pair[0].close()
        assert taken[visitor] == expected and taken[keeper] == expected[: len(taken[keeper])]
        assert (len(world.processes), len(world.readers())) == (4, 2)


def test_replicas_meet_the_same_error(world):
    def refuse(row):
        assert row["item"] != 9
        return row

    order = raydl.samplers.Sequential()
    with loader(range(20), 4, sampler=order, transform=T.Map(refuse), **TWO) as made:
        passes = list(map(iter, split(made, 2)))
        assert [next(each).step for _ in range(2) for each in passes] == [0, 0, 1, 1]
        for each in passes:
            with pytest.raises(raydl.SampleError, match="9"):
                next(each)


def test_only_the_same_loader_is_shared(photos):
    def digest(*steps, **options):
        shard = loader(photos, 8, transform=[T.Decode(), *steps], **options).shard(0, 2)
        copy = pickle.loads(cloudpickle.dumps(shard))
        (found,) = {likeness.digest_of(each._consumer.spec) for each in (shard, copy)}
        return found

    def adding(number):
        return T.Map(lambda row: {**row, "label": row["label"] + np.sum(number, dtype=int)})

    def variants():
        return [
            digest(T.Resize((8, 8))),
            digest(T.Resize((8, 9))),
            digest(T.Resize((8, 8)), seed=1),
            digest(T.Resize((8, 8)), exclude=[1]),
            digest(T.Resize((8, 8)), meta=["valid"]),
            digest(T.Resize((8, 8)), collate=lambda samples: samples[:1]),
            digest(T.Resize((8, 8)), collate=lambda samples: samples[1:]),
            digest(T.Resize((8, 8)), collate={"label": raydl.collate.List()}),
            digest(T.Resize((8, 8)), adding(1)),
            digest(T.Resize((8, 8)), adding(2)),
            digest(T.Resize((8, 8)), adding(np.arange(99_999) == 7)),
            digest(T.Resize((8, 8)), adding(np.arange(99_999) == 8)),
        ]

    assert variants() == variants() and len(set(variants())) == 12


UNDER_TORCH = """
import json, os, sys
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
import raydl
from raydl import Loader, sources  # Once for all four.

folder = sys.argv[1]
rank = 2 * (os.fork() == 0) + (os.fork() == 0)
dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
rows = raydl.sources.Stream(f"{folder}/data", shuffle_buffer=24, lanes=4)
loader = raydl.Loader(rows, global_batch_size=8, mesh=mesh, readers=raydl.Readers(per_shard=1))
seen = []
for batch in loader:
    seen.append([batch["n"].tolist(), loader.state_dict(), loader.metrics()["readers"]])
    if batch.step <= 5:
        dist.barrier()
    if batch.step == 5 and rank == 3:
        break
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump(seen, file)
loader.close()
try:
    while os.wait():
        pass
finally:
    os._exit(0)
"""


def test_ranks_of_a_mesh_in_processes(tmp_path):
    folder = write_numbers(tmp_path / "data", [26] * 4)
    run_script(UNDER_TORCH, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    whole = stream(folder, 8, lanes=4, shuffle_buffer=24)
    expected = [(batch["n"].tolist(), whole.state_dict()) for batch in whole]
    for rank, steps in enumerate(seen):
        own = slice(rank % 2 * 4, rank % 2 * 4 + 4)
        taken = [(numbers, state) for numbers, state, _ in steps]
        assert taken == [(numbers[own], state) for numbers, state in expected][: len(taken)]
    assert list(map(len, seen)) == [13, 13, 13, 6]
    assert [seen[rank][5][2] + seen[rank + 2][5][2] for rank in (0, 1)] == [1, 1]
