"""Batches that a reader writes straight into memory that its consumer has mapped."""

import multiprocessing
import os
import pickle
import random

import numpy as np
import pytest

import raydl
from raydl import sources
from raydl.runtime.transport import shared_memory as shared_batches
from raydl.runtime.transport.shared_memory import Borrower, Lender, Shared
from tests.support import loader

SHAPE = (4, 1 << 17)


def call(lender, borrower, value):
    claim = borrower.claim()
    travelled = pickle.loads(pickle.dumps(claim))
    lender.settle(travelled)
    array = lender.empty(SHAPE, np.uint8)
    array[:] = value
    return claim, lender.lend(travelled, array)


@pytest.mark.parametrize("seed", range(5))
def test_memory_is_reused_but_never_while_awaited_or_held(seed):
    chance, lender, borrower = random.Random(seed), Lender(4), Borrower()
    awaited, held, names = [], [], set()
    for value in range(250):
        awaited.append((value, *call(lender, borrower, value)))
        names.add(awaited[-1][2].name)
        if chance.random() < 0.05:
            awaited.clear()
        if len(awaited) > 2:
            expected, claim, shared = awaited.pop(0)
            held.append((expected, borrower.borrow(claim, shared)[1:, ::1000]))
        held = [each for each in held if chance.random() < 0.7]
        assert all((view == expected).all() for expected, view in held)
    assert len(names) < 50


def test_a_hoarder_gets_ordinary_arrays_and_no_descriptor_stays():
    before = len(os.listdir("/proc/self/fd"))
    lender, borrower = Lender(2), Borrower()
    calls = [call(lender, borrower, value) for value in range(40)]
    assert [type(array) for _, array in calls] == [Shared] * 32 + [np.ndarray] * 8
    arrays = [borrower.borrow(*each) for each in calls]
    del lender, borrower, calls
    assert [array.max() for array in arrays] == list(range(40))
    del arrays
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("reachable", [True, False])
def test_with_a_real_reader(cluster, monkeypatch, reachable):
    mapped, map_it = [], shared_batches._map

    def spy(array):
        mapped.append(array.name)
        return map_it(array if reachable else Shared("another", *list(vars(array).values())[1:]))

    monkeypatch.setattr(shared_batches, "_map", spy)
    source = sources.Function(lambda index: np.full(1 << 20, index, np.uint8), 200)
    with loader(source, 5, readers=raydl.Readers(per_shard=1)) as made:
        for batch in made:
            assert (batch.indices == batch["item"][:, ::999].T).all()
            batch["item"].zero_()
        assert made.metrics()["restarts"] == (0 if reachable else 1)
    assert 1 <= len(mapped) <= (8 if reachable else 1)


def test_a_forked_child_keeps_its_batch():
    lender, borrower, fork = Lender(4), Borrower(), multiprocessing.get_context("fork")
    array, later = borrower.borrow(*call(lender, borrower, 1)), fork.Event()
    child = fork.Process(target=lambda own: later.wait() and os._exit(own.max()), args=(array,))
    child.start()
    del array
    names = {call(lender, borrower, 2)[1].name for _ in range(9)}
    later.set(), child.join()
    assert child.exitcode == 1 and len(names) == 1
