"""From a reader's reply to tensors on their device."""

import threading

import numpy as np
import torch

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.batching.targets import ToTorch
from raydl.runtime.consumer import as_it_is
from tests.helpers.support import GPU, eventually, loader


def noise(index):
    pixels = np.random.default_rng(index).integers(0, 256, (96, 96, 3), np.uint8)
    return {"image": pixels, "ids": list(range(index % 4)), "boxes": np.ones((index % 3, 4))}


def make_loader(per_shard):
    return loader(
        sources.Function(noise, 256),
        16,
        transform=[T.Decode(), T.RandomCrop(80), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))],
        collate={"ids": collate.Ragged(), "boxes": collate.List()},
        readers=raydl.Readers(per_shard=per_shard, device="cpu"),
    )


def test_the_next_batch_is_made_in_another_thread_during_a_step(cluster, monkeypatch):
    threads, to_batch = [], ToTorch.to_batch
    monkeypatch.setattr(
        ToTorch,
        "to_batch",
        lambda *given: (to_batch(*given), threads.append(threading.get_ident()))[0],
    )
    with make_loader(per_shard=1) as made:
        batches = iter(made)
        next(batches)
        pending = made._own._prefetcher
        eventually(lambda: pending._arrived or pending.pool.has_reply(pending._sent[0].calls[0]))
        eventually(lambda: pending.pool.has_reply(pending._sent[-1].calls[0]))
        next(batches)
        eventually(lambda: len(threads) > 2)
        list(batches)
    assert threading.get_ident() not in threads


def check_feeds_a_busy_gpu(per_shard):
    expected, busy, held = list(make_loader(0)), torch.rand(4096, 4096, device="cuda"), []
    with make_loader(per_shard) as made, torch.cuda.stream(torch.cuda.Stream()):
        for batch in made._own.one_pass(ToTorch("cuda", {"ids": torch.int32}), as_it_is):
            # The batch is dropped while the GPU has yet to read it.
            late = 0 * (busy @ busy @ busy)[0, 0]
            values = (batch["image"], batch["ids"].values, *batch["boxes"], batch.indices)
            assert all(value.is_cuda for value in values) and values[1].dtype == torch.int32
            held.append([value + late for value in values])
    torch.cuda.synchronize()
    for values, batch in zip(held, expected, strict=True):
        wanted = (batch["image"], batch["ids"].values, *batch["boxes"], batch.indices)
        assert all((a.cpu() == b).all() for a, b in zip(values, wanted, strict=True))


class TestOnAGpu:
    pytestmark = GPU

    def test_from_this_process(self):
        check_feeds_a_busy_gpu(0)

    def test_from_readers(self, cluster):
        check_feeds_a_busy_gpu(2)

    def test_pinned_batches_stay_on_the_host(self):
        batch = next(make_loader(0)._own.one_pass(ToTorch(pin_memory=True), as_it_is))
        assert batch["image"].is_pinned() and batch["image"].equal(
            next(iter(make_loader(0)))["image"]
        )
