"""Every figure of docs/benchmarks.md, in one run: `make bench`."""

import argparse
import contextlib
import gc
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import ray

from benchmarks import (
    arrays,
    buckets,
    cameras,
    chaos,
    coordinator,
    formats,
    images,
    kernels,
    lanes,
    language,
    latency,
    launchers,
    many_ranks,
    media,
    memory,
    plot,
    recipes,
    robotics,
    samplers,
    skipping,
    small_batches,
    steering,
    streams,
    structured,
    table_formats,
    tables,
    training,
)
from benchmarks.harness import Comparison, start_ray
from benchmarks.settings import Settings

PARTS: dict[str, Callable[[Settings], list[Comparison] | None]] = {
    "uint8": images.uint8,
    "float32": images.float32,
    "cached": images.cached,
    "validation": images.validation,
    "jpegs": images.other_jpegs,
    "large": images.large,
    "kernels": kernels.races,
    "formats": formats.from_disk,
    "s3": formats.from_s3,
    "disk-cache": formats.from_the_disk_cache,
    "structured": structured.races,
    "scene": structured.with_a_scene,
    "cameras": cameras.races,
    "recipes": recipes.races,
    "buckets": buckets.races,
    "video": media.video,
    "audio": media.audio,
    "log-mel": media.log_mel,
    "windows": robotics.races,
    "table": small_batches.table,
    "dataset": small_batches.cheap_dataset,
    "wide": tables.wide,
    "arrow": table_formats.arrow,
    "lance": table_formats.lance,
    "hdf5": arrays.hdf5,
    "mds": arrays.mds,
    "pause": latency.pause,
    "tfrecord": streams.tfrecords,
    "skipping": skipping.races,
    "text": language.text,
    "chats": language.chats,
    "tokenized": language.tokenized,
    "tokens": language.token_files,
    "resume": language.resume_and_memory,
    "long-documents": language.long_documents,
    "steering": steering.races,
    "lanes": lanes.simulated_ranks,
    "samplers": samplers.races,
    "coordinator": coordinator.load,
    "states": many_ranks.states,
    "replicas": many_ranks.replicas,
    "memory": memory.readers,
    "listing": memory.listing,
    "bytes": tables.bytes_read,
    "parquet": tables.shuffled,
    "filtered": streams.parquet,
    "train": training.two_workers,
    "no-ray": launchers.races,
    "start": latency.first_batch,
    "chaos": chaos.everything,
}
# Ray Data leaves workers that have imported torch, which a later part's readers could inherit.
# Chaos leaves a small object store.
SPOIL_RAY = {"uint8", "float32", "parquet", "filtered", "train", "start", "chaos"}


class Tee:
    def __init__(self, screen: TextIO, file: TextIO) -> None:
        self._screen, self._file = screen, file

    def write(self, text: str) -> int:
        for stream in (self._screen, self._file):
            stream.write(text)
            stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._screen, name)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5, help="slow parts take at most 3")
    parser.add_argument("--seconds", type=float, default=1.2, help="the shortest timed interval")
    parser.add_argument("--kills", type=int, default=12, help="in the chaos part")
    parser.add_argument("--quick", action="store_true", help="race images with one peer only")
    parser.add_argument("--plot", type=Path, default=Path("build/benchmarks.png"))
    parser.add_argument("--log", type=Path, default=Path("build/benchmarks.txt"))
    return parser.parse_args()


def run(options: argparse.Namespace, scratch: str) -> list[str]:
    """Gives the parts that failed."""
    photos, began = images.photos_in(options.data, scratch), time.perf_counter()
    sizes = (options.rounds, options.seconds, options.kills, options.quick)
    comparisons, failed = [], []
    for part in options.only:
        started = time.perf_counter()
        try:
            if not ray.is_initialized():
                start_ray()
            # Ray ends a closed loader's readers a moment later, so they may still write here.
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
                comparisons += PARTS[part](Settings(photos, Path(own), *sizes)) or []
        except Exception:
            print(f"\n{part} FAILED\n{traceback.format_exc()}")
            failed.append(part)
        gc.collect()  # Ends the workers of the part's loaders.
        if part in SPOIL_RAY or part in failed:
            ray.shutdown()
        print(f"[{part} took {time.perf_counter() - started:.0f} s]")
    if comparisons:
        plot.draw(comparisons, options.plot)
        print(f"\nPlotted in {options.plot}")
    print(f"All took {(time.perf_counter() - began) / 60:.1f} minutes. Saved in {options.log}")
    if failed:
        print(f"FAILED: {', '.join(failed)}")
    return failed


def main() -> None:
    options = parse()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Ray Data's.
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        options.log.open("w") as log,
        contextlib.redirect_stdout(Tee(sys.stdout, log)),
        tempfile.TemporaryDirectory() as scratch,
    ):
        failed = run(options, scratch)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
