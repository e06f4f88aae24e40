"""raydl against DataLoader, DALI and Ray Data, in one run: `make bench`."""

import argparse
import tempfile
from pathlib import Path

import ray

from benchmarks import images, latency, plot, training
from benchmarks.harness import CORES, start_ray

PARTS = {
    "uint8": images.uint8,
    "float32": images.float32,
    "validation": images.validation,
    "large": images.large,
    "table": latency.small_batches,
    "pause": latency.pause,
    "train": training.two_workers,
    "start": latency.first_batch,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=24 * CORES, help="timed in each round")
    parser.add_argument("--quick", action="store_true", help="leave out the slower peers")
    parser.add_argument("--plot", type=Path, default=Path("build/benchmarks.png"))
    options = parser.parse_args()
    comparisons = []
    with tempfile.TemporaryDirectory() as scratch:
        photos = images.photos_in(options.data, scratch)
        for part in options.only:
            start_ray()  # Anew, so that no part inherits another's workers or memory.
            comparisons.append(PARTS[part](photos, options))
            ray.shutdown()
    plot.draw(comparisons, options.plot)
    print(f"\nPlotted in {options.plot}")


if __name__ == "__main__":
    main()
