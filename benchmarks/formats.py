"""The same images from every format, from disk, from S3, and from the disk cache."""

import collections
import contextlib
import time
from functools import partial
from pathlib import Path

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.images import BATCH_SIZE, BURST, SKIPPED, augmentation, touch
from benchmarks.rates import endless, steady_rate
from benchmarks.settings import Settings
from raydl import sources
from testbed import s3
from testbed.writers import TFRECORD_COLUMNS, write_all

BATCHES = 64
KINDS = {
    "ImageFolder": ("folder", sources.ImageFolder, "image"),
    "WebDataset": ("tar", sources.WebDataset, "jpg"),
    "TFRecord": ("tfrecord", partial(sources.TFRecord, columns=TFRECORD_COLUMNS), "image"),
    "Parquet": ("parquet", sources.Parquet, "image"),
}


def write_formats(photos: sources.ImageFolder, root: Path) -> None:
    count = BATCHES * BATCH_SIZE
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


def rate(loader: raydl.Loader, field: str, seconds: float) -> float:
    batches = (batch[field] for batch in endless(loader))
    return steady_rate(batches, touch, SKIPPED, BURST, seconds)


def make_loader(
    source: sources.Source, field: str, readers: raydl.Readers | None = None
) -> raydl.Loader:
    steps = augmentation(field=field)
    return raydl.Loader(source, global_batch_size=BATCH_SIZE, transform=steps, readers=readers)


def from_disk(settings: Settings) -> list[Comparison]:
    write_formats(settings.photos, root := settings.scratch)
    # A reader of Parquet or tar works through many batches' chunks at once.
    seconds = 2 * settings.seconds
    contenders = {
        name: partial(rate, make_loader(build(root / folder), field), field, seconds)
        for name, (folder, build, field) in KINDS.items()
    }
    return [compare("From disk", contenders, "ImageFolder", settings.few_rounds, "images a second")]


def from_s3(settings: Settings) -> list[Comparison]:
    """The server and the delaying proxy share the cores with the readers."""
    write_formats(settings.photos, settings.scratch / "bucket")
    with s3.serve(settings.scratch) as port, contextlib.closing(s3.Proxy(port)) as proxy:

        def delayed(delay: float, loader: raydl.Loader, field: str) -> float:
            proxy.delay = delay
            return rate(loader, field, settings.seconds)

        def race(name: str) -> Comparison:
            folder, build, field = KINDS[name]
            proxy.delay, title = 0, f"{name} from S3"
            with make_loader(build(proxy.uri(f"bucket/{folder}")), field) as loader:
                delays = {"no delay": 0, "30 ms a request": 0.03}
                contenders = {k: partial(delayed, v, loader, field) for k, v in delays.items()}
                rounds = settings.few_rounds
                return compare(title, contenders, "no delay", rounds, "images a second")

        return list(map(race, KINDS))


def from_the_disk_cache(settings: Settings) -> list[Comparison]:
    """Later epochs over S3 with a delay, against the same files on the local disk."""
    write_formats(settings.photos, root := settings.scratch / "bucket")
    readers = raydl.Readers(disk_cache="2GB", disk_cache_dir=settings.scratch / ".cache")
    time.sleep(3)  # A file that has only just been written is not cached.
    with s3.serve(settings.scratch) as port, contextlib.closing(s3.Proxy(port)) as proxy:
        proxy.delay = 0.03

        def race(name: str) -> Comparison:
            folder, build, field = KINDS[name]
            remote = make_loader(build(proxy.uri(f"bucket/{folder}")), field, readers)
            with remote, make_loader(build(root / folder), field) as local:
                size = sum(path.stat().st_size for path in (root / folder).rglob("*.*"))
                for epoch in (1, 2):
                    proxy.bytes_sent = 0
                    collections.deque(remote, 0)
                    print(
                        f"{name}: epoch {epoch} fetched {proxy.bytes_sent / size:.2%} of the data"
                    )
                loaders = {"local disk": local, "raydl, disk_cache": remote}
                seconds = 2 * settings.seconds
                contenders = {k: partial(rate, v, field, seconds) for k, v in loaders.items()}
                return compare(name, contenders, "local disk", settings.rounds, "images a second")

        return list(map(race, KINDS))
