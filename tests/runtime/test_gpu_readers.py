"""GPU readers. Without a GPU the same code runs on DALI's CPU operators and shared memory."""

import os
import signal

import numpy as np
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.imaging.backends.gpu import GpuBackend
from raydl.imaging.backends.graph import GraphBackend
from raydl.runtime import devices
from raydl.runtime.gpu import Gpu
from testbed.kills import actor_pids
from tests.helpers.pixels import assert_close
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.support import AUGMENT, GPU, encode, eventually, loader, no_actors, photo

NORMALIZED = [*AUGMENT, T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(
        devices, "reader_gpu", lambda a, _: None if a.readers.device == "cpu" else StandInGpu()
    )


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=GPU)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


def shard_of(source, device="gpu", per_shard=0, batch_size=8, **options):
    readers = raydl.Readers(device=device, per_shard=per_shard)
    return loader(
        source, batch_size, **{"transform": NORMALIZED, **options}, readers=readers
    ).iterator()


def images(shard, device="cpu"):
    return [batch["image"] for batch in shard.iter_torch_batches(device=device)]


def assert_same(ours, theirs):
    assert all(a.equal(b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": AUGMENT},
        {"collate": {"image": collate.Images("NHWC")}},
        {"transform": [T.Decode(), T.ToFloat()], "collate": {"image": collate.Padded()}},
        {"transform": [T.Decode(), T.Map(lambda image: 255 - image, "image"), T.Resize((9, 9))]},
        {"collate": lambda samples: {"image": torch.stack([s["image"] for s in samples])}},
    ],
)
def test_batches_are_close_to_the_cpu_s(photos, device, options):
    shard = shard_of(photos, **options)
    expected = images(shard_of(photos, "cpu", **options))
    for ours, theirs in zip(images(shard, device), expected, strict=True):
        assert str(ours.device) == device
        assert_close(ours.cpu(), theirs, mean=0.03 if ours.is_floating_point() else 2)
    assert (shard.metrics()["device"], shard.metrics()["fallback"]) == (device, None)


def test_numpy_batches_come_to_the_host(photos, device):
    arrays = [torch.from_numpy(batch["image"]) for batch in shard_of(photos).iter_batches()]
    assert_same(arrays, [each.cpu() for each in images(shard_of(photos), device)])


def test_actors_hand_over_the_same_bytes_through_seeks_and_deaths(
    cluster, photos, device, monkeypatch
):
    from raydl.runtime.transport.cuda_ipc import CudaChannel, Extent

    lend = CudaChannel.lease
    monkeypatch.setattr(
        CudaChannel, "lease", lambda own: lend(own) or pytest.fail("no buffer is free")
    )
    routes, collect = set(), CudaChannel.receive
    monkeypatch.setattr(
        CudaChannel,
        "receive",
        lambda *given: (
            routes.update(
                (isinstance(h, Extent), h.overflow is not None)
                for h in given[2]
                if not isinstance(h, np.ndarray) or h.ndim == 4
            )
            or collect(*given)
        ),
    )
    options = {"sampler": samplers.Blocks(lanes=2)}  # Both readers have a part of each batch.
    shard, alone = shard_of(photos, per_shard=2, **options), shard_of(photos, **options)
    held = images(shard, device)
    for _ in range(6):
        next(iter(shard.iter_torch_batches(device=device, prefetch_batches=50)))
    os.kill(actor_pids("ReaderShell")[0], signal.SIGKILL)
    shard.set_epoch(1)
    held += images(shard, device)
    assert_same(held, images(alone, device) + images(alone, device))
    assert routes == {(True, False)}
    assert (shard.metrics()["restarts"], shard.metrics()["fallback"]) == (1, None)
    shard.close()
    eventually(no_actors)


def test_where_ipc_fails_batches_go_through_the_host(cluster, photos, device, monkeypatch):
    from raydl.runtime.transport.cuda_ipc import CudaChannel

    lend = CudaChannel.lease
    monkeypatch.setattr(
        CudaChannel, "lease", lambda own: lend(own)._replace(open=open, address=("/no",))
    )
    shard, alone = shard_of(photos, per_shard=1), shard_of(photos)
    with pytest.warns(raydl.RaydlWarning, match="host memory: CUDA IPC fails.*FileNotFoundError"):
        assert_same(images(shard, device), images(alone, device))
    assert_same(images(shard, device), images(alone, device))  # A second warning would raise.
    assert "through host memory" in shard.stats()
    shard.close()


@without_a_gpu
def test_where_the_decode_fails_auto_uses_the_cpu(cluster, photos, monkeypatch):
    expected = images(shard_of(photos, "cpu"))
    monkeypatch.setattr(devices, "reader_gpu", lambda *_: Gpu("cuda:0"))
    shard = shard_of(photos, "auto", per_shard=1)
    with pytest.warns(raydl.RaydlWarning, match="use the CPU. DALI cannot decode on cuda:0"):
        assert_same(images(shard), expected)
    assert shard.metrics()["device"] == "cpu" and "cannot decode" in shard.stats()
    shard.close()
    eventually(no_actors)
    with pytest.raises(raydl.RaydlError, match="cannot decode on cuda:0"):
        images(shard_of(photos, "gpu"))


def test_the_check_notices_wrong_pixels(monkeypatch):
    tensors = GpuBackend._tensors
    monkeypatch.setattr(GpuBackend, "_tensors", lambda *given: [t.flip(2) for t in tensors(*given)])
    with pytest.raises(raydl.RaydlError, match="differs from the CPU's"):
        StandInGpu().backend(1).check()


def test_a_bad_image_is_replaced_but_a_failing_gpu_is_raised(device, monkeypatch):
    files = [encode(photo(seed=n), "PNG" if n % 2 else "JPEG") for n in range(4)]
    files[1] = files[1][:200]
    table = sources.Table({"image": files})
    shard = shard_of(table, sampler=samplers.Sequential(), on_error="replace")
    (batch,) = shard.iter_torch_batches(device=device)
    assert batch.valid.tolist() == [True, False, True, True]

    def out_of_memory(renderer, jobs, output=GraphBackend._output):
        if jobs[0].jpeg:  # Pillow could stand in for the decoder, but with other bytes.
            raise RuntimeError("CUDA out of memory")
        return output(renderer, jobs)

    monkeypatch.setattr(GraphBackend, "_output", out_of_memory)
    with pytest.raises(raydl.RaydlError, match="failed on a good image .*out of memory"):
        images(shard, device)


@without_a_gpu
def test_no_gpu_is_an_error_before_anything_starts(photos):
    made = loader(photos, 8, transform=AUGMENT, readers=raydl.Readers(device="gpu"))
    for iterable in (made, made.iterator(), made.iterator().iter_batches()):
        with pytest.raises(raydl.RaydlError, match="torch sees none.*use_gpu=True"):
            iter(iterable)
    with pytest.raises(ValueError, match="need a share"):
        raydl.Readers(device="gpu", placement="spread")


@pytest.mark.parametrize(
    ("options", "consumer", "expected"),
    [
        ({}, "cuda:3", "cuda:3"),
        ({}, "cuda", "cuda:2"),
        ({}, "cuda:1", "cuda:1"),
        ({}, "cpu", None),
        ({"transform": []}, "cuda:3", None),
        ({"transform": [T.Decode(), T.Map(dict)]}, "cuda:3", None),
        ({"transform": [T.Decode(), T.Map(abs, "image")]}, "cuda:3", None),
        ({"transform": [T.Map(dict), T.Decode(), T.Map(abs, "label")]}, "cuda:3", "cuda:3"),
        ({"collate": list}, "cuda:3", None),
        ({"collate": {"image": collate.Padded()}}, "cuda:3", None),
        ({"collate": {"label": collate.List()}}, "cuda:3", "cuda:3"),
        ({"readers": raydl.Readers(device="cpu")}, "cuda:3", None),
        ({"readers": raydl.Readers(device="gpu"), "collate": list}, "cpu", "cuda:2"),
        ({"readers": raydl.Readers(placement="spread")}, "cuda:3", None),
        ({"readers": raydl.Readers(placement="spread", resources={"GPU": 1})}, "cpu", "cuda:0"),
    ],
)
def test_which_gpu_the_readers_use(photos, monkeypatch, options, consumer, expected):
    spec = loader(photos, 8, **{"transform": AUGMENT, **options})._own.spec
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    assert devices.reader_gpu(spec, consumer) == (expected and Gpu(expected))


def test_cpu_readers_leave_normalizing_to_the_device(photos, monkeypatch):
    from raydl.batching import upload

    sent, place = set(), upload.Upload.place
    monkeypatch.setattr(
        upload.Upload,
        "place",
        lambda own, v: sent.add((v.ndim, type(v), str(v.dtype))) or place(own, v),
    )
    first, *_ = images(shard_of(photos, "cpu"), "meta")
    assert (first.device.type, first.dtype) == ("meta", torch.float32)
    assert {dtype for axes, kind, dtype in sent if (axes, kind) == (4, np.ndarray)} == {"uint8"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cpu_readers_feed_a_busy_gpu(cluster, photos):
    shard, busy, held = shard_of(photos, "cpu", per_shard=1), torch.rand(4096, 4096).cuda(), []
    for batch in shard.iter_torch_batches(device="cuda"):
        held.append(batch["image"] + 0 * (busy @ busy)[0, 0])
    for ours, theirs in zip(held, images(shard_of(photos, "cpu")), strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, atol=1e-6)
    shard.close()
