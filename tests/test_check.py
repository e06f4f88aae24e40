"""`raydl.testing.check` catches faulty parts of each kind, and passes sound ones."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, RandomSampler

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.testing import check
from tests.helpers.streams import write_numbers
from tests.helpers.support import loader, photo

NUMBERS = sources.Table({"n": range(40)})
LISTS = sources.Table({"ids": [list(range(n % 5 + 1)) for n in range(40)]})


def counting(value=lambda count: count):
    counter = itertools.count(1)
    return lambda row: {**row, "count": value(next(counter))}


def failure(made, **options):
    with pytest.raises(AssertionError) as caught:
        check(made, **{"steps": 6, **options})
    return str(caught.value)


def test_a_counter_fails_each_comparison_by_itself():
    made = loader(NUMBERS, 8, transform=T.Map(counting()))
    message = failure(made)
    assert message.startswith(
        "A run with 3 readers differs from the first run at epoch 0, step 1, position 0, field "
        "'count': it has "
    )
    assert "likely cause is a source, function or transform that keeps state" in message
    assert "on 2 ranks differs from the first run at epoch 0, step 0, position 4" in failure(
        made, readers=()
    )
    resumed = failure(made, readers=(), worlds=(), resume_at=[3])
    assert "resumes on 1 rank after 3 of the steps differs" in resumed and "step 3" in resumed


@pytest.mark.parametrize("repeat", [False, True])
def test_a_stage_with_a_counter(tmp_path, repeat):
    folder = write_numbers(tmp_path, [9] * 8)
    stream = sources.Stream(folder, lanes=2, shuffle_buffer=0, preprocess=counting(), repeat=repeat)
    assert "'count'" in failure(loader(stream, 8))


def test_a_packer_must_not_carry_rows_over_to_its_next_call():
    def packer(carries_over):
        tokens = []

        def pack(row):
            if not carries_over:
                tokens.clear()
            tokens.extend(row["ids"])
            while len(tokens) >= 5:
                yield {"ids": [tokens.pop(0) for _ in range(5)]}

        return loader(sources.Preprocess(many, [pack]), 32)

    many = sources.Table({"ids": [list(range(n, n + 7)) for n in range(401)]})
    assert "keeps state between calls" in failure(packer(carries_over=True), steps=16)
    check(packer(carries_over=False), steps=4, worlds=[2])


def test_state_in_a_class_is_found_and_left_as_it_was():
    class Counted:
        calls = 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            type(self).calls += 1
            return {"calls": self.calls}

    made = loader(Counted(), 8)
    before = Counted.calls, Counted.__getitem__
    assert "keeps state" in failure(made)
    assert (Counted.calls, Counted.__getitem__) == before


@pytest.mark.parametrize("collation", [None, list, {"ids": collate.Padded()}])
def test_unseeded_randomness(collation):
    def noisy(row):
        return {"ids": np.array([1.0, np.random.default_rng().random()])}

    message = failure(loader(NUMBERS, 8, transform=T.Map(noisy), collate=collation))
    assert message.startswith("A second run differs") and "field 'ids[1]'" in message
    assert "default_rng() without a seed" in message


@dataclasses.dataclass
class Held:
    value: object


@pytest.mark.parametrize(
    "value",
    [
        lambda count: np.append(np.zeros(5000), count),
        lambda count: "a" * 20_000 + str(count),
        lambda count: bytes([count % 256]),
        lambda count: torch.tensor(count, dtype=torch.bfloat16),
        lambda count: Held({"deep": [Held(count)]}),
        lambda count: photo(4, 4, count),
        lambda count: np.zeros(2, np.int32 if count > 12 else np.uint32),
        lambda count: -0.0 if count > 12 else 0.0,
        lambda count: None if count > 12 else 0,
    ],
)
def test_a_difference_in_any_kind_of_value(value):
    def build(function):
        return loader(sources.Function(lambda n: function({"n": n}), 40), 8, collate=list)

    message = failure(build(counting(value)), steps=3)
    found, expected = message.split(": it has ")[1].split(".\n")[0].split(" instead of ")
    assert "field 'count" in message and found != expected
    check(build(lambda row: {"count": value(row["n"])}), steps=2, worlds=[2], readers=())


def test_a_sampler_with_state():
    class Advancing(samplers.Sampler):
        start = 0

        def num_steps(self, epoch):
            return 1000

        def batch(self, epoch, step):
            self.start += 1
            return (self.start + np.arange(8)) % epoch.size

    message = failure(loader(NUMBERS, 8, sampler=Advancing()))
    assert "epoch 0, step 0" in message and "a sampler that keeps state" in message


class Doubling(IterableDataset):
    """Its state leaves out the factor, which is 1 for long enough to pass a short trial."""

    def __init__(self, is_complete):
        self.is_complete = is_complete
        self.next = 0
        self.factor = 1

    def __iter__(self):
        while True:
            self.next += 1
            self.factor *= 2 if self.next == 150 else 1
            yield {"n": self.factor * self.next}

    def state_dict(self):
        return {"next": self.next, "factor": self.factor if self.is_complete else 1}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_wrong_state_dict():
    message = failure(loader(Doubling(is_complete=False), 32), steps=None)
    assert "resumes on" in message and "it has 193 instead of 386" in message
    assert "state_dict() leaves something out" in message
    check(loader(Doubling(is_complete=True), 32))


def test_a_collate_function_with_state():
    counter = itertools.count()
    message = failure(loader(LISTS, 8, collate=lambda rows: {"number": next(counter)}))
    assert "step 1, field 'number'" in message and "a collate function" in message


def test_a_constructor_that_shuffles():
    def build():
        return loader(random.SystemRandom().sample(range(40), 40), 8)

    assert failure(build).startswith("A loader built again")
    check(build(), steps=2)


def test_an_error_that_only_a_resume_meets():
    class InOrder:
        latest = -1

        def __call__(self, row):
            assert row["n"] <= self.latest + 1, "a row is missing"
            self.latest = max(self.latest, row["n"])
            return row

    made = loader(NUMBERS, 8, sampler=samplers.Sequential(), transform=T.Map(InOrder()))
    message = failure(made, worlds=(), readers=(), resume_at=[4])
    assert "fails, though the first run did not" in message and "a row is missing" in message
    with pytest.raises(raydl.SampleError):  # One that every run meets is no difference.
        check(loader(sources.Function(lambda n: 1 // n, 8), 8))


def padded(rows):
    ids = [torch.tensor(row["ids"]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.rand(())


class Curriculum:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + 100 * self.epoch, random.random(), float("nan")


SOUND = {
    "padding": lambda: loader(LISTS, 7, collate=collate.Padded()),
    "ragged": lambda: loader(LISTS, 7, collate={"ids": collate.Ragged()}),
    "a collate function": lambda: loader(LISTS, 7, collate=padded),
    "a torch sampler": lambda: loader(NUMBERS, 9, sampler=RandomSampler(range(40))),
    "an endless sampler": lambda: loader(NUMBERS, 9, sampler=samplers.Cycle(range(11))),
    "set_epoch": lambda: loader(Curriculum(), 8),
    "one row a batch": lambda: loader(NUMBERS, 1, replicas=2),
    "lanes": lambda: loader(
        LISTS, 8, sampler=samplers.Blocks(shuffle_buffer=8, lanes=2), collate=padded
    ),
    "an endless stream": lambda: loader(Doubling(is_complete=True), 8, collate=list),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_parts_pass(name):
    check(SOUND[name], steps=7)


def test_it_begins_where_the_loader_stands_and_leaves_it_there():
    def build():
        return loader(NUMBERS, 8, transform=T.Map(counting()))

    made, untouched = build(), build()
    batches, expected = iter(made), iter(untouched)
    next(batches), next(expected)
    states = torch.get_rng_state(), random.getstate()
    assert "step 2" in failure(made)
    assert states[0].equal(torch.get_rng_state()) and states[1] == random.getstate()
    assert made.state_dict() == untouched.state_dict()
    assert next(batches)["count"].equal(next(expected)["count"])


def test_it_starts_no_reader_process_and_no_coordinator(monkeypatch):
    monkeypatch.delattr("raydl.runtime.pools.opening._launcher")
    monkeypatch.delattr("raydl.runtime.link.CoordinatorLink.connect")
    check(raydl.Loader(range(50), global_batch_size=32, readers=raydl.Readers(per_shard=2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worlds": [9]}, "global_batch_size is only 8"),
        ({"worlds": 2}, "list of integers"),
        ({"readers": [0]}, "readers"),
        ({"steps": 4, "resume_at": [4]}, "resume_at has 4"),
        ({"loader": NUMBERS}, "needs a raydl.Loader"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(raydl.RaydlError, match=message):
        check(**{"loader": loader(NUMBERS, 8), **options})
