"""The readers' memory: on images, and as the data grows."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import raydl
from benchmarks import images, streams, tables
from benchmarks.rates import endless
from benchmarks.settings import Settings
from benchmarks.usage import private_megabytes, reader_pids, resident_megabytes
from raydl import sources


def readers(settings: Settings) -> None:
    print("\nPeak memory of each reader")
    source, _ = images.repeated(settings.photos, images.BATCHES)
    for kind, normalize in {"uint8": False, "float32": True}.items():
        steps = images.augmentation(normalize)
        loader = raydl.Loader(source, global_batch_size=images.BATCH_SIZE, transform=steps)
        show_peak(f"Random crops, {kind}", loader, steps=100)

    files = tables.write_rows(settings.scratch / "rows")
    makers: dict[str, Callable[[list[Path]], raydl.Loader]] = {
        "Shuffled Parquet": lambda copies: tables.make_loader(sources.Parquet(copies)),
        "The filtered stream": streams.filtered,
    }
    for (name, make), copies in itertools.product(makers.items(), (1, 10)):
        show_peak(f"{name}, {copies * tables.ROWS:,} rows", make(files * copies), steps=2500)


def listing(settings: Settings) -> None:
    print("\nPeak memory of each reader, over 20,000 shuffled files")
    for count in (1_000, 1_000_000):
        folder = settings.scratch / str(count)
        for label in range(count // 1000):
            (folder / f"class-{label:04}").mkdir(parents=True)
            stem = f"{folder}/class-{label:04}/a-photo-with-a-usual-name"
            Path(f"{stem}-0.jpg").touch()
            for number in range(1, 1000):
                os.link(f"{stem}-0.jpg", f"{stem}-{number}.jpg")
        loader = raydl.Loader(sources.ImageFolder(folder), global_batch_size=100)
        show_peak(f"{count:,} paths", loader, steps=200)


def show_peak(title: str, loader: raydl.Loader, steps: int) -> None:
    others, private, resident = set(reader_pids()), [], []
    with loader:
        for _ in itertools.islice(endless(loader), 0, steps, steps // 50):
            own = set(reader_pids()) - others
            private += map(private_megabytes, own)
            resident += map(resident_megabytes, own)
    figures = f"{max(private):.0f} MB private (RssAnon), {max(resident):.0f} MB resident (RSS)"
    print(f"  {title}: {figures}; {len(own)} readers", flush=True)
