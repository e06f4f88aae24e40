"""The same images from every format, from S3 with and without delay, and a million paths."""

import argparse
import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

import raydl
from benchmarks.harness import compare, start_ray, steady_rate
from benchmarks.images import BATCH_SIZE, SKIPPED, augmentation, photos_in, touch
from benchmarks.usage import readers_megabytes
from raydl import sources
from testbed import s3
from testbed.writers import TFRECORD_COLUMNS, write_all

BATCHES = 48
KINDS = {
    "ImageFolder": ("folder", sources.ImageFolder, "image"),
    "WebDataset": ("tar", sources.WebDataset, "jpg"),
    "TFRecord": ("tfrecord", partial(sources.TFRecord, columns=TFRECORD_COLUMNS), "image"),
    "Parquet": ("parquet", sources.Parquet, "image"),
}


def write_formats(photos: sources.ImageFolder, root: Path) -> None:
    count = (BATCHES + 2 * SKIPPED) * BATCH_SIZE
    # Bytes after a JPEG's end keep Parquet from storing repeated photos only once.
    samples = [
        {"image": photos[n % len(photos)]["image"] + str(n).encode(), "label": n % 5}
        for n in range(count)
    ]
    write_all(root, samples, files=8, rows_a_group=64)
    for number, sample in enumerate(samples):
        path = root / f"folder/{sample['label']}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sample["image"])


def rate(loader: raydl.Loader, field: str) -> float:
    return steady_rate((batch[field] for batch in loader), touch, SKIPPED, BATCHES)


def make_loader(source: sources.Source, field: str) -> raydl.Loader:
    return raydl.Loader(source, global_batch_size=BATCH_SIZE, transform=augmentation(field=field))


def from_disk(root: Path, rounds: int) -> None:
    contenders = {
        name: partial(rate, make_loader(build(root / folder), field), field)
        for name, (folder, build, field) in KINDS.items()
    }
    compare("From disk", contenders, "ImageFolder", rounds, "images a second")


def from_s3(root: Path, rounds: int) -> None:
    """The server and the delaying proxy share the cores with the readers."""
    with s3.serve(root.parent) as port, contextlib.closing(s3.Proxy(port)) as proxy:

        def delayed(seconds: float, loader: raydl.Loader, field: str) -> float:
            proxy.delay = seconds
            return rate(loader, field)

        for name, (folder, build, field) in KINDS.items():
            with make_loader(build(proxy.uri(f"{root.name}/{folder}")), field) as loader:
                delays = {"no delay": 0, "30 ms a request": 0.03}
                contenders = {k: partial(delayed, v, loader, field) for k, v in delays.items()}
                compare(f"{name} from S3", contenders, "no delay", rounds, "images a second")


def listing(root: Path) -> None:
    print("\nPrivate memory of each reader, after 20,000 shuffled files")
    for count in (1_000, 1_000_000):
        folder = root / f"listing-{count}"
        for label in range(count // 1000):
            (folder / f"class-{label:04}").mkdir(parents=True)
            first = folder / f"class-{label:04}/a-photo-with-a-usual-name-0.jpg"
            first.touch()
            for number in range(1, 1000):
                os.link(first, first.with_name(f"a-photo-with-a-usual-name-{number}.jpg"))
        readers = raydl.Readers(per_shard=2)
        with raydl.Loader(
            sources.ImageFolder(folder), global_batch_size=100, readers=readers
        ) as loader:
            batches = (batch for _ in range(20) for batch in loader)
            for _ in range(200):
                next(batches)
            print(f"  {count:,} paths: {readers_megabytes() / 2:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["disk", "s3", "listing"])
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bucket = Path(scratch, "s3", "bucket")
        write_formats(photos_in(options.data, scratch), bucket)
        start_ray()
        if "disk" in options.parts:
            from_disk(bucket, options.rounds)
        if "s3" in options.parts:
            from_s3(bucket, options.rounds)
        if "listing" in options.parts:
            listing(Path(scratch))
