"""The batched torch operations, against the CPU's kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raydl.core.cuda import on_loading_stream, to_device, wait_for_loading
from raydl.imaging import ops
from raydl.imaging.backends import kernels, torch_passes
from raydl.imaging.fusion import Frame
from testbed.passes import KINDS, NORMALIZE
from tests.cuda.devices import keep_busy, on_a_gpu, on_each_device

SAME_SIZE = [
    name for name in KINDS if not name.endswith(("padding", "resize", "turn", "normalize"))
]
of_each_dtype = pytest.mark.parametrize("dtype", ["uint8", "float32"])


def pictures(count, dtype, chance):
    coarse = chance.integers(30, 200, (count, 6, 7, 3)).repeat(7, 1).repeat(7, 2)
    pixels = coarse + chance.integers(0, 20, coarse.shape)
    pixels[0, ..., 0] = 77  # A flat channel.
    return list((pixels / (1 if dtype == "uint8" else 255)).astype(dtype))


def on(device, images, passes):
    given = [to_device(image.transpose(2, 0, 1), torch.device(device)) for image in images]
    results = torch_passes.run(given, passes)
    assert all(
        np.array_equal(a.cpu().permute(1, 2, 0), b) for a, b in zip(given, images, strict=True)
    )
    return [each.permute(1, 2, 0).cpu().numpy() for each in results]


def expected(op, image):
    is_frame = isinstance(op, Frame)
    return kernels.finish_frame(op, op.window.cut(image)) if is_frame else kernels.run(op, image)


@on_each_device
@of_each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_each_agrees_with_the_cpu(kind, dtype, device):
    chance = np.random.default_rng(0)
    images = pictures(8, dtype, chance)
    own = [KINDS[kind](chance, image) for image in images]
    for ours, op, image in zip(on(device, images, [[op] for op in own]), own, images, strict=True):
        theirs = expected(op, image)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        difference = np.abs(ours.astype(float) - theirs)
        if dtype == "float32" or kind == "normalize":
            assert difference.max() < 1e-4
        elif kind.endswith("resize"):  # The CPU rounds after each of its two passes.
            assert difference.max() <= 2 and difference.mean() < 0.3
        else:
            assert difference.max() <= 1 and difference.mean() < 0.01


@on_each_device
@of_each_dtype
def test_an_image_s_bytes_do_not_depend_on_its_batch(dtype, device):
    chance = np.random.default_rng(1)
    images = pictures(48, dtype, chance)
    passes = [
        [KINDS[kind](chance, image) for kind in [*chance.choice(SAME_SIZE, 5), "bicubic resize"]]
        for image in images
    ]
    whole = on(device, images, passes)
    for part in (slice(0, 7), slice(7, 48, 3), *(slice(n, n + 1) for n in range(48))):
        for ours, theirs in zip(on(device, images[part], passes[part]), whole[part], strict=True):
            assert ours.tobytes() == theirs.tobytes()


@on_each_device
@pytest.mark.parametrize("window", [None, ops.Crop(3, 4, 10, 20), ops.Crop(5, 5, 0, 0)])
def test_a_partner_is_normalized_as_it_is_mixed_in(device, window):
    own, other = pictures(2, "uint8", np.random.default_rng(2))
    partner = torch.from_numpy(other).to(device)
    (ours,) = on(device, [own], [[NORMALIZE, ops.Mix(0.3, partner, NORMALIZE, window)]])
    theirs = kernels.run(ops.Mix(0.3, other, NORMALIZE, window), kernels.run(NORMALIZE, own))
    np.testing.assert_array_equal(ours, theirs)


def test_colour_steps_in_any_order_take_few_batches(monkeypatch):
    stacks, stack = [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda given: stacks.append(len(given)) or stack(given))
    chance = np.random.default_rng(3)
    images = pictures(64, "uint8", chance)
    orders = [chance.permutation(["brightness", "contrast", "saturation", "hue"]) for _ in images]
    on("cpu", images, [[KINDS[kind](chance, images[0]) for kind in own] for own in orders])
    assert sum(stacks) == 4 * 64 and len(stacks) <= 16


@on_a_gpu
def test_nothing_waits_for_the_device_or_for_the_training_stream():
    chance, device = np.random.default_rng(4), torch.device("cuda:0")
    images = pictures(len(KINDS), "uint8", chance)
    passes = [[make(chance, images[0])] for make in KINDS.values()]

    def load():
        with on_loading_stream(device):
            torch_passes.run([to_device(i.transpose(2, 0, 1), device) for i in images], passes)

    for _ in range(2):  # The first use of a kernel, and new memory, may wait.
        load(), torch.cuda.synchronize()
    keep_busy(4 * 10**9)
    step = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        load()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    wait_for_loading(device)
    assert not step.query()


def test_they_import_nothing_but_torch_and_numpy():
    code = """
import sys
import raydl.batching.upload, raydl.imaging.backends.torch_passes, raydl.runtime.transport.cuda_ipc
assert not {"ray", "pyarrow", "nvidia.dali", "PIL", "xxhash"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
