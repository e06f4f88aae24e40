"""Batches that a reader writes straight into memory that its consumer has mapped."""

import multiprocessing
import os
import pickle
import random

import numpy as np
import pytest

import raydl
from raydl import collate, sources
from raydl.runtime.transport import shared_memory
from raydl.runtime.transport.shared_memory import (
    Overflow,
    Shared,
    SharedMemoryChannel,
    SharedMemorySender,
)
from tests.helpers.support import loader

SHAPE = (4, 1 << 17)


def call(sender, channel, value):
    lease = channel.lease()
    travelled = pickle.loads(pickle.dumps(lease))
    sender.begin(travelled)
    array = sender.buffers.empty(SHAPE, np.uint8)
    array[:] = value
    return lease, *sender.send(travelled, [array])


def receive(channel, lease, handle):
    return channel.receive(lease, [handle])[0]


@pytest.mark.parametrize("seed", range(5))
def test_memory_is_reused_but_never_while_awaited_or_held(seed):
    chance, sender, channel = random.Random(seed), SharedMemorySender(4), SharedMemoryChannel()
    awaited, held, names = [], [], set()
    for value in range(250):
        awaited.append((value, *call(sender, channel, value)))
        names.add(awaited[-1][2].buffer.name)
        if chance.random() < 0.05:
            awaited.clear()
        if len(awaited) > 2:
            expected, lease, shared = awaited.pop(0)
            held.append((expected, receive(channel, lease, shared)[1:, ::1000]))
        held = [each for each in held if chance.random() < 0.7]
        assert all((view == expected).all() for expected, view in held)
    assert len(names) < 50


def test_a_hoarder_gets_ordinary_arrays_and_no_descriptor_stays():
    before = len(os.listdir("/proc/self/fd"))
    sender, channel = SharedMemorySender(2), SharedMemoryChannel()
    calls = [call(sender, channel, value) for value in range(40)]
    assert [type(array) for _, array in calls] == [Shared] * 32 + [Overflow] * 8
    arrays = [receive(channel, *each) for each in calls]
    assert "more than 32 arrays" in channel.fallback
    del sender, channel, calls
    assert [array.max() for array in arrays] == list(range(40))
    del arrays
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("reachable", [True, False])
def test_with_a_real_reader(cluster, monkeypatch, reachable):
    mapped, map_it = [], shared_memory._map

    def spy(buffer):
        mapped.append(buffer.name)
        return map_it(buffer if reachable else buffer._replace(name="another"))

    monkeypatch.setattr(shared_memory, "_map", spy)
    source = sources.Function(lambda index: np.full(1 << 20, index, np.uint8), 200)
    with loader(source, 5, readers=raydl.Readers(per_shard=1)) as made:
        for batch in made:
            assert (batch.indices == batch["item"][:, ::999].T).all()
            batch["item"].zero_()
        figures = made.metrics()
        assert figures["restarts"] == 0
        assert figures["transport"] == ("shared memory" if reachable else "object store")
        assert ("shared memory is out of reach" in made.stats()) != reachable
    assert 1 <= len(mapped) <= (20 if reachable else 1)  # Of 40 steps, which go four a call.


def test_a_forked_child_keeps_its_batch():
    sender, channel, fork = (
        SharedMemorySender(4),
        SharedMemoryChannel(),
        multiprocessing.get_context("fork"),
    )
    array, later = receive(channel, *call(sender, channel, 1)), fork.Event()
    child = fork.Process(target=lambda own: later.wait() and os._exit(own.max()), args=(array,))
    child.start()
    del array
    names = {call(sender, channel, 2)[1].buffer.name for _ in range(9)}
    later.set(), child.join()
    assert child.exitcode == 1 and len(names) == 1


def test_small_arrays_travel_in_one_buffer_that_is_used_again():
    sender, channel, names = SharedMemorySender(4), SharedMemoryChannel(), set()

    def arrays_of(value):
        columns = [np.full(9001, value, dtype) for dtype in ("i8", "f8", "?", "c16")]
        return [*columns, np.arange(12).reshape(3, 4).T, np.zeros((0, 2)), np.array(["a"], object)]

    held = []
    for value in range(12):
        lease = channel.lease()
        sender.begin(lease)
        handles = sender.send(lease, arrays_of(value))
        names |= {handle.buffer.name for handle in handles[:-1]}
        held = [*held[-1:], (value, channel.receive(lease, handles))]
        for expected, arrays in held:
            for found, sent in zip(arrays, arrays_of(expected), strict=True):
                np.testing.assert_array_equal(found, sent, strict=True)
    assert len(names) <= 4


def test_columns_that_were_made_in_shared_memory_travel_as_they_lie():
    sender, channel = SharedMemorySender(4), SharedMemoryChannel()
    lease = channel.lease()
    columns = sender.buffers.empty_together([((50_001,), np.dtype(kind)) for kind in ("i8", "?")])
    received = channel.receive(lease, sender.send(lease, columns))
    for column, arrived in zip(columns, received, strict=True):
        column[:] = np.arange(50_001) % 3
        np.testing.assert_array_equal(arrived, column, strict=True)


def test_large_arrays_of_several_shapes_arrive_whole_and_writable(cluster):
    samples = sources.Function(lambda n: {"masks": np.full((n % 3 + 1, 600, 600), n, np.uint8)}, 12)
    with loader(samples, 4, collate=collate.List(), readers=raydl.Readers(per_shard=1)) as made:
        held = [pair for batch in made for pair in zip(batch.indices, batch["masks"], strict=True)]
    for index, masks in held:
        assert masks.shape == (index % 3 + 1, 600, 600) and (masks.add_(1) == index + 1).all()
