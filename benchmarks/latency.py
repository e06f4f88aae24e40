"""Where fixed costs show: the end of an epoch, and the first batch."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import CORES, Comparison, compare, start_ray, turns
from benchmarks.rates import duration
from benchmarks.settings import Settings

IMPORTING = "import torch, in a new process"


def pause(settings: Settings) -> list[Comparison]:
    """The training step takes a quarter longer than the tuned DataLoader needs for a batch."""
    source, work = images.repeated(settings.photos, 6 * CORES)
    epochs = {images.PEER: peers.data_loader(work), "raydl": images.raydl_epoch(source, work)}
    for epoch in epochs.values():
        list(epoch())
    step = 1.25 * duration(lambda: list(epochs[images.PEER]())) / (6 * CORES)

    def steps_waited(epoch: peers.Epoch) -> float:
        for _ in epoch():
            time.sleep(step)
            ended = time.perf_counter()
        batches = iter(epoch())
        next(batches)
        waited = time.perf_counter() - ended
        list(batches)
        return waited / step

    contenders = {name: partial(steps_waited, epoch) for name, epoch in epochs.items()}
    title = "The pause between epochs"
    return [compare(title, contenders, images.PEER, settings.few_rounds, "steps")]


def first_batch(settings: Settings) -> list[Comparison]:
    """From building a loader to its first batch: on an unused Ray, and then beside that loader."""
    source, work = images.repeated(settings.photos, 4 * CORES)
    builders = {
        # Fewer workers, to import torch sooner.
        images.RAY_DATA: partial(peers.ray_data, work, tasks_a_core=1),
        "raydl": partial(images.raydl_epoch, source, work),
    }
    first: dict[str, list[float]] = {name: [] for name in builders}
    second: dict[str, list[float]] = {name: [] for name in [IMPORTING, *builders]}
    for name in turns(list(builders), settings.few_rounds):
        start_ray()
        time.sleep(2)  # Ray's own processes finish starting.
        if name == "raydl":
            second[IMPORTING].append(_importing_torch())
        alive = []
        for times in (first, second):
            took, epoch = _first_batch(builders[name])
            times[name].append(took)
            alive.append(epoch)
            if times is first:
                _train_on(epoch, seconds=5)
            time.sleep(1.5)  # Lets what it does in the background finish.
        del alive, epoch  # While their Ray still runs.
    return [
        Comparison("The first batch", "seconds", images.RAY_DATA, first).show(),
        Comparison("A second loader's first batch", "seconds", IMPORTING, second).show(),
    ]


def _first_batch(build: Callable[[], peers.Epoch]) -> tuple[float, peers.Epoch]:
    started = time.perf_counter()
    epoch = build()
    batches = iter(epoch())
    next(batches)
    took = time.perf_counter() - started
    list(batches)
    return took, epoch


def _train_on(epoch: peers.Epoch, seconds: float) -> None:
    """A second loader is mostly one for validation, which starts after some training."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        list(epoch())


def _importing_torch() -> float:
    """Without the interpreter's own start."""
    code = "from time import perf_counter as now; at = now(); import torch; print(now() - at)"
    return float(subprocess.check_output([sys.executable, "-c", code]))
