"""Groups that are only cut must give the batches that single steps give."""

import copy
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raydl
from raydl import samplers, sources
from raydl.runtime.plain_steps import PlainSteps
from tests.helpers.support import loader

ATTRIBUTES = ["indices", "valid", "first", "global_size", "epoch", "seed"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not divide|gets a filler)")


class Slices:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 1003

    def __getitem__(self, index):
        return self.make(index)


def as_tuple(index):
    return torch.full((3,), index, dtype=torch.float16), torch.tensor(index % 9, dtype=torch.uint8)


def as_dict(index):
    return {"n": index, "x": np.float32(index), "flag": index % 2 == 0, "v": np.arange(2) * index}


def late_float(index):
    return index + 0.5 if index == 900 else index


def described(batch):
    values = list(batch.values()) if isinstance(batch, dict) else list(batch)
    values += [getattr(batch, name) for name in ATTRIBUTES]
    return type(batch), [(v.dtype, v.tolist()) if torch.is_tensor(v) else v for v in values]


@pytest.fixture(params=["table", "lanes", "tokens", as_tuple, as_dict, late_float])
def build(request, tmp_path):
    sampler = None
    if request.param == "tokens":
        np.save(tmp_path / "tokens.npy", np.arange(4012, dtype=np.uint16) * 16)
        source = sources.Tokens(tmp_path, 4)
    elif callable(request.param):
        source = Slices(request.param)
    else:
        source = sources.Table({"n": np.arange(1003, dtype=np.int32), "v": np.ones((1003, 2))})
        sampler = samplers.Blocks(lanes=4) if request.param == "lanes" else None
    return lambda readers: loader(source, 8, sampler=sampler, last_batch="pad", readers=readers)


def test_they_equal_single_steps(world, build, monkeypatch):
    delivered = []
    deliver = PlainSteps.deliver
    monkeypatch.setattr(PlainSteps, "deliver", lambda *a: delivered.append(1) or deliver(*a))
    with build(raydl.Readers(per_shard=2)) as made:
        batches = [*made, *made]
    assert len(delivered) > 20
    monkeypatch.setattr(PlainSteps, "if_possible", lambda *_: None)
    monkeypatch.setattr("raydl.batching.collation.stack_if_uniform", lambda _: None)
    with build(raydl.Readers(per_shard=0)) as made:
        assert list(map(described, batches)) == list(map(described, [*made, *made]))


@pytest.mark.parametrize(
    "change",
    [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b)), lambda b: b.to("cpu")],
)
def test_attributes_that_are_made_late_survive_copies(change):
    made = loader(sources.Table({"n": np.arange(400)}), 4)
    for step, batch in enumerate(made):
        batch.epoch = "mine"
        other = change(batch)
        assert (other.step, other.epoch, other.global_size) == (step, "mine", 4)
        assert other.indices.equal(batch["n"]) and not hasattr(other, "another")
        assert len(pickle.dumps(other)) < 4000


def test_a_state_can_name_such_a_batch():
    made = loader(sources.Table({"n": np.arange(400)}), 4)
    assert made.state_dict(after=list(made)[50])["step"] == 51


def rarely_drawing(index):
    python = random.random() if index == 700 else 0.0
    numpy = np.random.random() if index == 900 else 0.0
    return python, numpy, torch.rand(()), torch.initial_seed() % 1000


def rarely_peeking(index):
    return int(np.random.get_state()[1][1]) if index > 500 else 0


def restoring(index):
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


@pytest.mark.parametrize(
    ("make", "is_spared"), [(rarely_drawing, True), (rarely_peeking, False), (restoring, False)]
)
def test_sparing_a_dataset_its_seeds_changes_no_sample(monkeypatch, make, is_spared):
    def values():
        return list(map(described, loader(Slices(make), 16, sampler=samplers.Sequential())))

    seeds = []
    seed = random.seed
    monkeypatch.setattr(random, "seed", lambda key: seeds.append(key) or seed(key))
    found = values()
    assert (len(seeds) < 500) == is_spared
    monkeypatch.setattr("raydl.data.sample_seeding._CALLS_OF_A_CHEAP_SAMPLE", 0)
    assert found == values()


@pytest.mark.parametrize("per_shard", [0, 1])
@pytest.mark.parametrize("width", [1, 1 << 14])
def test_a_kept_field_keeps_no_other_step_in_memory(world, per_shard, width):
    table = sources.Table({"x": np.zeros((400, width), np.float32)})
    with loader(table, 4, readers=raydl.Readers(per_shard=per_shard)) as made:
        for batch in list(made.iterator().iter_batches())[10:]:
            memory = batch["x"]
            while isinstance(memory.base, np.ndarray):
                memory = memory.base
            assert memory.nbytes <= 2 * batch["x"].nbytes


def fails_late(row):
    if row["n"] == 1500:
        raise ValueError("late")
    return row


@pytest.mark.parametrize("per_shard", [0, 2])
def test_the_steps_before_a_stream_s_error_arrive(world, tmp_path, per_shard):
    pq.write_table(pa.table({"n": np.arange(2000)}), tmp_path / "rows.parquet", 100)
    stream = sources.Stream(tmp_path, shuffle_buffer=0, lanes=1, preprocess=fails_late)
    seen = []
    with loader(stream, 4, readers=raydl.Readers(per_shard=per_shard)) as made:
        with pytest.raises(raydl.SampleError, match="late"):
            for batch in made:
                seen += batch["n"].tolist()
    assert seen == list(range(len(seen))) and len(seen) >= 1396
