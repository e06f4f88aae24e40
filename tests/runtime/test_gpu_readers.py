"""GPU readers. Without a GPU the same code runs on DALI's CPU operators and shared memory."""

import os
import signal

import numpy as np
import pytest
import torch

import raydl
from examples import deit, dino
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.batching.results import ImageBatch
from raydl.core import columns
from raydl.core.columns import Columns
from raydl.imaging.backends.dali import FedPipeline
from raydl.imaging.lazy_image import DevicePixels
from raydl.runtime import devices
from raydl.runtime.gpu import Gpu
from testbed.kills import actor_pids
from testbed.passes import NORMALIZE
from tests.helpers.pixels import assert_close
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.support import AUGMENT, GPU, encode, eventually, loader, no_actors, photo

NORMALIZED = [*AUGMENT, T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
RECIPES = {
    "DeiT": deit.augmentation(3),
    "DINO": dino.augmentation(),
    "erasing": [*NORMALIZED, T.RandomErasing(0.5, value="random")],
}
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def stand_in(monkeypatch):
    def choose(spec, _):
        return devices.Choice(None if spec.readers.device == "cpu" else StandInGpu(), "of a test")

    monkeypatch.setattr(devices, "choose", choose)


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


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_one_pipeline_never_leaves_the_device_and_is_the_same_on_any_world(
    photos, device, recipe, monkeypatch
):
    def run(readers, world):
        readers = raydl.Readers(device=readers, per_shard=0)
        made = loader(photos.subset(range(12)), 12, transform=RECIPES[recipe], readers=readers)
        passes = [made.shard(r, world).iter_torch_batches(device=device) for r in range(world)]
        batches = [next(iter(each)) for each in passes]
        return [torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]]

    def note(pipeline, build=FedPipeline._build):
        built.append(pipeline)
        return build(pipeline)

    def refuse(*_):
        raise AssertionError("pixels came to the host")

    expected, built = run("cpu", 1), []
    monkeypatch.setattr(FedPipeline, "_build", note)
    monkeypatch.setattr("raydl.imaging.backends.gpu.GpuBackend.check", lambda _: None)
    monkeypatch.setattr(DevicePixels, "array", property(refuse))
    monkeypatch.setattr("raydl.imaging.backends.gpu._on_the_host", refuse)
    monkeypatch.setattr(ImageBatch, "__iter__", refuse)
    whole = run("gpu", 1)
    assert len(built) == 1
    for ours, theirs in zip(whole, expected, strict=True):
        assert_close(ours, theirs, mean=0.03)
    assert_same(run("gpu", 4), whole)


def test_pieces_join_on_the_device_though_only_one_is_normalized_yet():
    pixels = torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8)
    waiting = ImageBatch(pixels, NORMALIZE, 0)
    joined = columns.join([Columns(waiting, 2), Columns(waiting.finished(), 2)]).fields
    expected = ImageBatch(pixels.numpy(), NORMALIZE, 0).finished().pixels
    assert joined.levels is None and joined.pixels.equal(torch.tensor(expected).repeat(2, 1, 1, 1))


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

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    shard = shard_of(photos, "auto", per_shard=1)
    monkeypatch.setattr(devices, "_cores_a_gpu", lambda _: 4)
    with pytest.warns(raydl.RaydlWarning, match="use the CPU.*likely cause is expandable_segments"):
        assert_same(images(shard, device), images(shard_of(photos, "cpu"), device))
    assert shard.metrics()["device"] == "cpu" and "failed its test" in shard.stats()
    shard.close()


@without_a_gpu
def test_where_the_decode_fails_auto_uses_the_cpu(cluster, photos, monkeypatch):
    expected = images(shard_of(photos, "cpu"))
    monkeypatch.setattr(devices, "choose", lambda *_: devices.Choice(Gpu("cuda:0"), ""))
    shard = shard_of(photos, "auto", per_shard=1)
    with pytest.warns(raydl.RaydlWarning, match="use the CPU. DALI cannot decode on cuda:0"):
        assert_same(images(shard), expected)
    assert shard.metrics()["device"] == "cpu" and "cannot decode" in shard.stats()
    shard.close()
    eventually(no_actors)
    with pytest.raises(raydl.RaydlError, match="cannot decode on cuda:0"):
        images(shard_of(photos, "gpu"))


def test_the_check_notices_wrong_pixels(monkeypatch):
    name = "raydl.imaging.backends.gpu.GpuBackend._own_copy"
    monkeypatch.setattr(name, lambda _, images, mode: images.flip(1))
    with pytest.raises(raydl.RaydlError, match="differs from the CPU's"):
        StandInGpu().backend(1).check()


def test_a_bad_image_is_replaced_but_a_failing_gpu_is_raised(device, monkeypatch):
    files = [encode(photo(seed=n), "PNG" if n % 2 else "JPEG") for n in range(4)]
    files[1] = files[1][:200]
    table = sources.Table({"image": files})
    shard = shard_of(table, sampler=samplers.Sequential(), on_error="replace")
    (batch,) = shard.iter_torch_batches(device=device)
    assert batch.valid.tolist() == [True, False, True, True]

    def out_of_memory(*_):  # Pillow could stand in for the decoder, but with other bytes.
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr("raydl.imaging.backends.gpu.GpuBackend._decoded", out_of_memory)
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
        ({"transform": RECIPES["DeiT"]}, "cuda:3", "cuda:3"),
        ({"transform": RECIPES["DINO"]}, "cuda:3", "cuda:3"),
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
    monkeypatch.setattr(devices, "_cores_a_gpu", lambda _: 4)
    assert devices.choose(spec, consumer).gpu == (expected and Gpu(expected))


def test_auto_counts_the_node_s_cores_for_each_of_its_gpus(cluster, photos, monkeypatch):
    spec = loader(photos, 8, transform=AUGMENT)._own.spec
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # All that this job can see.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    for cpus, gpu, reason in [(32, Gpu("cuda:0"), "only 4 cores"), (96, None, "has 12 cores")]:
        node = {"CPU": cpus, "GPU": 8}
        monkeypatch.setattr("raydl.runtime.cluster.resources_here", lambda node=node: node)
        choice = devices.choose(spec, "cuda:0")
        assert choice.gpu == gpu and reason in choice.reason


@pytest.mark.parametrize(("format", "max_side"), [("PNG", None), ("JPEG", 16)])
def test_auto_leaves_what_pillow_decodes_to_the_cpu(format, max_side):
    table = sources.Table({"image": [encode(photo(), format)]})
    spec = loader(table, 1, transform=T.Decode(max_side=max_side))._own.spec
    assert "no JPEG" in devices.choose(spec, "cuda:0").reason


def test_stats_say_why_and_when_a_gpu_may_help(cluster, photos, monkeypatch):
    monkeypatch.setattr(devices, "_cores_a_gpu", lambda _: 12)
    choose = devices.choose
    monkeypatch.setattr(devices, "choose", lambda spec, _: choose(spec, "cuda:0"))
    with loader(photos, 8, transform=AUGMENT, readers=raydl.Readers(per_shard=1)) as made:
        list(made)
        assert "back end, since this node has 12 cores a GPU" in made.stats()
        made._own._metrics.counts.update(wait_seconds=9, decode_seconds=9)
        assert 'decode: try Readers(device="gpu"), or' in made.stats()


def test_a_train_worker_without_a_gpu_takes_none(photos, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    name = "raydl.integrations.ray_train.worker.worker_device"
    monkeypatch.setattr(name, lambda: torch.device("cpu"))
    made = loader(photos, 8, transform=AUGMENT, readers=raydl.Readers(device="gpu"))
    for iterable in (made, made.iterator().iter_torch_batches(), made.iterator().iter_batches()):
        with pytest.raises(raydl.RaydlError, match=r"reserved none.*use_gpu=True"):
            iter(iterable)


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
