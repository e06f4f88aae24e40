"""Kills actors at random and compares the output; then looks for spilling and for leaks."""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import raydl
from benchmarks.harness import start_ray
from benchmarks.settings import Settings
from benchmarks.usage import private_megabytes, readers_megabytes
from examples.shapes import draw_folder
from raydl import sources
from raydl import transforms as T
from testbed.kills import EVENTS, kill_and_compare

STORE_BYTES = 300 << 20
AUGMENT = [T.Decode(), T.RandomResizedCrop(32), T.RandomHorizontalFlip()]
CALM_SECONDS = 5  # Between kills, so that a spare reader is ready, as in a long job.


def kills(photos: sources.ImageFolder, scratch: Path, count: int) -> None:
    for number in range(16):
        (scratch / f"{number}.csv").write_text("n\n" + "\n".join(map(str, range(30 + 3 * number))))
    rows = sources.Stream(scratch / "*.csv", shuffle_buffer=64)
    for name, source, transform in [("Images", photos, AUGMENT), ("A stream", rows, [])]:
        stalls, epochs = kill_and_compare(source, transform, -(-count // 2), 0, CALM_SECONDS)
        killed = sum(stall.kills for stall in stalls)
        print(f"{name}: {killed} kills over {epochs} epochs, output identical", flush=True)
        for kind in ("all", *EVENTS):
            if seconds := [stall.seconds for stall in stalls if kind in ("all", stall.kind)]:
                print(
                    f"  {kind}: {len(seconds)} stalls, {statistics.median(seconds):.1f} s median, "
                    f"{max(seconds):.1f} s at most",
                    flush=True,
                )


def spilling(spill_folder: Path) -> None:
    source = sources.Function(lambda index: np.full(1 << 20, index % 251, np.uint8), 1000)
    delivered, spilled, held = 0, 0, []
    with raydl.Loader(source, global_batch_size=16) as loader:
        while delivered < 10 * STORE_BYTES:
            for batch in loader:
                delivered += batch["item"].nbytes
                held = [*held[-30:], batch]  # More than the store could hold.
                spilled = max(spilled, sum(path.is_file() for path in spill_folder.rglob("*")))
                time.sleep(0.02)  # A trainer slower than its readers.
    print(
        f"{delivered / STORE_BYTES:.1f} times the object store delivered, {spilled} files spilled"
    )


def growth(title: str, loader: raydl.Loader, epochs: int) -> None:
    readings = []
    with loader:
        for epoch in range(1, epochs + 1):
            for _ in loader:
                pass
            if epoch % (epochs // 4) == 0:
                readings.append(f"{readers_megabytes():.0f} + {private_megabytes('self'):.0f}")
        bad = loader.stats().splitlines()[0].split(", ")[-1].split(";")[0]
    print(f"{title} ({bad}), MB in readers + consumer at each quarter: {', '.join(readings)}")


def run(scratch: Path, kill_count: int) -> None:
    print("\nChaos")
    logging.getLogger("raydl").setLevel(logging.ERROR)
    photos = sources.ImageFolder(draw_folder(scratch / "shapes", 25))
    start_ray(object_store_memory=STORE_BYTES, object_spilling_directory=f"{scratch}/spilled")
    if kill_count:
        kills(photos, scratch, kill_count)
    spilling(scratch / "spilled")
    growth("200 epochs", raydl.Loader(photos, global_batch_size=32, transform=AUGMENT), 200)
    for path in map(Path, photos.paths[::4]):
        path.write_bytes(path.read_bytes()[:-500])
    damaged = sources.ImageFolder(scratch / "shapes")
    replacing = {"global_batch_size": 32, "transform": AUGMENT, "on_error": "replace"}
    growth("Damaged images", raydl.Loader(damaged, **replacing), 40)


def everything(settings: Settings) -> None:
    run(settings.scratch, settings.kills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), parser.parse_args().kills)
