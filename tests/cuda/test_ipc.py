"""The hand-over of batches between processes."""

import multiprocessing
import random

import pytest
import torch

from raydl.core.cuda import loading_stream
from raydl.runtime.transport.cuda_ipc import CudaChannel, CudaMemory, CudaSender
from raydl.runtime.transport.slots import Slots
from tests.cuda.devices import keep_busy, on_a_gpu, on_each_device
from tests.helpers.host_memory import HostMemory


class Copying:
    done = False

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_lent_twice_or_while_it_is_read(seed):
    chance, slots, lent, copies = random.Random(seed), Slots(4), [], {}
    for _ in range(300):
        action = chance.choices(["lend", "hold", "finish", "recall"], [8, 6, 3, 1])[0]
        if action == "lend" and (slot := slots.lend()) is None:
            assert len(lent) == 4
        elif action == "lend":
            assert slot in range(4) and slot not in lent
            assert slot not in copies or copies.pop(slot).done
            lent.append(slot)
        elif action == "hold" and lent:
            copies[lent[0]] = Copying()
            slots.hold(lent[0], until=copies[lent.pop(0)])
        elif action == "finish" and copies:
            chance.choice(list(copies.values())).done = True
        elif action == "recall":
            slots.recall()
            lent.clear()


def test_lending_waits_only_when_no_slot_is_free():
    slots, copy = Slots(2), Copying()
    slots.hold(slots.lend(), until=copy)
    assert (slots.lend(), copy.done) == (1, False)
    assert (slots.lend(), copy.done) == (0, True)


def batch(number, rows=8, device="cpu"):
    chance = torch.Generator().manual_seed(number)
    images = torch.randint(256, (rows, 3, 33, 31), dtype=torch.uint8, generator=chance)
    return [images.to(device), torch.rand(rows, 5, generator=chance).to(device).T]


def memory(device):
    return HostMemory() if device == "cpu" else CudaMemory(loading_stream(torch.device(device)))


def write(pipe, device):
    own = memory(device)
    sender = CudaSender(own)
    while True:
        lease, number, rows = pipe.recv()
        with own.on_stream():
            pipe.send(sender.send(lease, batch(number, rows, device)))


class Writer:
    def __init__(self, device):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=write, args=(theirs, device), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, lease, number, rows=8):
        self.pipe.send((lease, number, rows))
        return lease

    def answer(self):
        return self.pipe.recv()


def same(tensors, expected):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return all(torch.as_tensor(a).cpu().equal(b) for a, b in zip(tensors, expected, strict=True))


@on_each_device
def test_batches_cross_unharmed_whatever_the_writer_does(device):
    channel, writer = CudaChannel(memory(device), slots=3), Writer(device)
    leases, held = [writer.ask(channel.lease(), number) for number in range(3)], []
    assert channel.lease() is None
    for number in range(3, 40):
        sent = writer.answer()
        assert all(each.overflow is None for each in sent)
        held.append(channel.receive(leases[number - 3], sent))
        leases.append(writer.ask(channel.lease(), number))
    assert len({lease.address for lease in leases}) == 3

    channel.recall()  # Three calls are still under way. The large batch outgrows the buffers, once.
    routes = []
    for number in range(4):
        lease = writer.ask(channel.lease(), number, rows=1000)
        sent = [writer.answer() for _ in range(1 if number else 4)][-1]
        routes.append(sent[0].overflow is None)
        assert same(channel.receive(lease, sent), batch(number, 1000))
    assert routes == [False, True, True, True]

    freeing = channel.close(writer.process.pid)
    freeing.join(0.3)
    assert freeing.is_alive()
    writer.process.kill()
    freeing.join(30)
    assert not freeing.is_alive()
    assert all(str(tensors[0].device) == device for tensors in held)
    assert all(same(tensors, batch(number)) for number, tensors in enumerate(held))


@on_a_gpu
def test_a_slow_consumer_s_buffer_is_not_lent_while_it_is_being_copied():
    own = memory("cuda:0")
    channel, writer, held = CudaChannel(own, slots=1), Writer("cuda:0"), []
    for number in range(8):
        lease = writer.ask(channel.lease(), number)
        sent = writer.answer()
        with own.on_stream():
            keep_busy()
        held.append(channel.receive(lease, sent))
    assert all(same(tensors, batch(number)) for number, tensors in enumerate(held))
    writer.process.kill()


@on_a_gpu
def test_a_dead_writer_s_buffers_are_freed():
    def allocated():
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
        return torch.cuda.memory_allocated()

    channel, writer = CudaChannel(memory("cuda:0"), slots=2), Writer("cuda:0")
    before = allocated()
    for lease in [writer.ask(channel.lease(), number) for number in range(2)]:
        channel.receive(lease, writer.answer())
    assert allocated() > before
    writer.process.kill()
    channel.close(writer.process.pid).join(30)
    assert allocated() <= before


def lend_and_wait(pipe, device):
    channel = CudaChannel(memory(device), slots=1)
    pipe.send(channel.lease())
    pipe.recv()


@on_each_device
def test_a_writer_outlives_its_consumer(device):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    consumer = context.Process(target=lend_and_wait, args=(theirs, device), daemon=True)
    consumer.start()
    lease, sender = pipe.recv(), CudaSender(memory(device))
    before = sender.send(lease, batch(0, device=device))
    consumer.kill(), consumer.join()
    assert sender.send(lease, batch(1, device=device)) == before
