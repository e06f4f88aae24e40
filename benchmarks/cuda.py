"""The parts of loading that touch CUDA but not DALI. It needs only torch and NumPy."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from raydl.batching.upload import Upload
from raydl.core.cuda import loading_stream, on_loading_stream
from raydl.imaging import ops
from raydl.imaging.backends import torch_passes
from raydl.runtime.transport.cuda_ipc import CudaChannel, CudaMemory, CudaSender
from testbed.passes import KINDS, NORMALIZE, resized_crop

BATCH_SIZE, SIDE, ROUNDS = 128, 224, 7
DEVICE = torch.device("cuda:0")
SHAPE = (BATCH_SIZE, 3, SIDE, SIDE)
JITTER = ["brightness", "contrast", "saturation", "hue"]
POLICY = [*JITTER[:3], "solarize", "posterize", "equalize", "autocontrast", "sharpen"]
POLICY += ["nearest warp"] * 5


def _writer(pipe: Any) -> None:
    memory = CudaMemory(loading_stream(DEVICE))
    sender, batch = CudaSender(memory), torch.zeros(SHAPE, dtype=torch.uint8, device=DEVICE)
    while True:
        pipe.send(sender.send(pipe.recv(), [batch]))


def hand_over() -> Callable[[], object]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=_writer, args=(theirs,), daemon=True).start()
    channel = CudaChannel(CudaMemory(loading_stream(DEVICE)), slots=2)

    def work() -> object:
        pipe.send(lease := channel.lease())
        return channel.receive(lease, pipe.recv())

    return work


def upload(batch: np.ndarray) -> object:
    with Upload(DEVICE, DEVICE) as own:
        return torch_passes.with_levels(own.place(batch), NORMALIZE)


def deit(chance: np.random.Generator) -> Callable[[], object]:
    """All that follows the crop: two steps of a policy, normalizing, erasing and mixing."""
    images = torch.randint(256, SHAPE, dtype=torch.uint8, device=DEVICE).unbind()
    like = np.zeros((SIDE, SIDE, 3), np.uint8)
    passes = [
        [
            *(KINDS[kind](chance, like) for kind in chance.choice(POLICY, 2)),
            NORMALIZE,
            *[KINDS["erase"](chance, like.astype(np.float32))] * (number % 4 == 0),
            ops.Mix(chance.random(), images[number ^ 1].permute(1, 2, 0), NORMALIZE),
        ]
        for number in range(BATCH_SIZE)
    ]
    return partial(torch_passes.run, images, passes)


def dino(chance: np.random.Generator) -> Callable[[], object]:
    """Two large and six small views of each decoded image, with colour jitter and blur."""
    like = np.zeros((375, 500, 3), np.uint8)
    images = torch.randint(256, (BATCH_SIZE, 3, 375, 500), dtype=torch.uint8, device=DEVICE)
    passes = [
        [
            resized_crop(side, "bicubic")(chance, like),
            *(KINDS[kind](chance, like) for kind in chance.permutation(JITTER)),
            *[KINDS["blur"](chance, like)] * (number % 2),
        ]
        for side in [SIDE] * 2 + [96] * 6
        for number in range(BATCH_SIZE)
    ]
    return partial(torch_passes.run, images.unbind() * 8, passes)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    chance, batch = np.random.default_rng(0), np.ones(SHAPE, np.uint8)
    floats = batch.astype(np.float32)
    contenders = {
        "torch's .to() of float32": lambda: torch.from_numpy(floats).to(DEVICE),
        "Pinned upload of uint8, normalized there": partial(upload, batch),
        "CUDA IPC from another process": hand_over(),
        "The DeiT recipe's torch steps": deit(chance),
        "The DINO recipe's torch steps": dino(chance),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for _ in range(3 + ROUNDS):
        for name, work in contenders.items():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            held, started = torch.cuda.memory_allocated(), time.perf_counter()
            with on_loading_stream(DEVICE):
                work()
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
            peaks[name] = (torch.cuda.max_memory_allocated() - held) / 1e6
    print(f"{torch.cuda.get_device_name()}: batches of {BATCH_SIZE}, median of {ROUNDS} rounds")
    for name, own in seconds.items():
        rate = BATCH_SIZE / statistics.median(own[-ROUNDS:])
        print(f"  {name:44}{rate:>10,.0f} images a second{peaks[name]:>8,.0f} MB at the peak")


if __name__ == "__main__":
    main()
