"""This checkout against an earlier commit, on each kind of work: `make bench-against REF=...`.

Each side is a process that imports its own raydl. They share one Ray, and take turns.
"""

import argparse
import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np
import ray

import raydl
from benchmarks import formats, images, language, steering, streams, structured, tables
from benchmarks.harness import compare, start_ray
from benchmarks.rates import endless, steady_rate
from examples import next_item
from raydl import sources
from raydl import transforms as T

REPOSITORY = Path(__file__).parent.parent
Work = tuple[raydl.Loader, Callable[[Any], int], int]  # With what to do to a batch, and how many.


def _crops(root: Path, steps: list, count: int = 32, cache: str | None = None) -> Work:
    photos = sources.ImageFolder(root / "images/folder")
    loader = raydl.Loader(
        photos.subset(np.arange(len(photos)) % 256),
        global_batch_size=images.BATCH_SIZE,
        transform=steps,
        readers=raydl.Readers(cache=cache),
    )
    return loader, lambda batch: images.touch(batch["image"]), count


def _format(root: Path, name: str) -> Work:
    folder, build, field = formats.KINDS[name]
    loader = formats.make_loader(build(root / "images" / folder), field)
    return loader, lambda batch: images.touch(batch[field]), 32


def _small_batches(_: Path) -> Work:
    chance, rows = np.random.default_rng(0), 200_000
    columns = {name: chance.integers(1 << 20, size=rows) for name in ("user", "label")}
    table = sources.Table({"features": chance.random((rows, 32), np.float32), **columns})
    return raydl.Loader(table, global_batch_size=32), lambda batch: len(batch["label"]), 12_000


def _cameras(root: Path) -> Work:
    photos = sources.ImageFolder(root / "images/folder")
    jpegs = [structured.enlarged(photos[number]["image"]) for number in range(24)]
    return structured.make_loader(jpegs), structured.touch, 20


def _histories(root: Path) -> Work:
    loader = next_item.make_loader(root / "histories", streams.HISTORIES_A_BATCH)
    return loader, lambda batch: len(batch["items"]), 1800  # Readers work hundreds of steps ahead.


def _packed(root: Path) -> Work:
    loader = steering.make_loader([root / "a", root / "b"])
    return loader, lambda batch: len(batch["input_ids"]), 1000


WORK: dict[str, Callable[[Path], Work]] = {
    "uint8": lambda root: _crops(root, images.augmentation()),
    "float32": lambda root: _crops(root, images.augmentation(normalize=True)),
    "cached": lambda root: _crops(root, images.augmentation(), 80, cache="1GB"),
    "validation": lambda root: _crops(root, [T.Decode(), T.Resize(256), T.CenterCrop(224)]),
    "tar": partial(_format, name="WebDataset"),
    "parquet-images": partial(_format, name="Parquet"),
    "cameras": _cameras,
    "table": _small_batches,
    "parquet": lambda root: (tables.make_loader(sources.Parquet(root / "rows")), tables.touch, 976),
    "filtered": lambda root: (streams.filtered([root / "rows"]), tables.touch, 690),
    "tfrecord": _histories,
    "packed": _packed,
}


def serve(pipe: Connection) -> None:
    address, root = pipe.recv()
    own = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
    ray.init(address, runtime_env=own, logging_level=logging.ERROR, log_to_driver=False)
    where = sources.Function(lambda _: sys.modules["raydl"].__file__, 1)
    with raydl.Loader(where, global_batch_size=1, readers=raydl.Readers(per_shard=1)) as probe:
        assert Path(next(iter(probe))["item"][0]).parent == Path.cwd() / "raydl"
    while name := pipe.recv():
        loader, touch, count = WORK[name](root)
        with loader:
            batches = endless(loader)
            while pipe.recv():
                skipped = max(count // 6, images.SKIPPED)  # What was prefetched while idle.
                pipe.send(steady_rate(batches, touch, skipped, count))


@contextlib.contextmanager
def side(tree: Path, root: Path) -> Iterator[Connection]:
    ours, theirs = Pipe()
    command = [sys.executable, "-m", "benchmarks.regression", "--serve", str(theirs.fileno())]
    paths = {"PYTHONPATH": os.pathsep.join([str(tree), str(REPOSITORY)])}
    with subprocess.Popen(command, cwd=tree, env=os.environ | paths, pass_fds=[theirs.fileno()]):
        theirs.close()
        with ours:
            ours.send((ray.get_runtime_context().gcs_address, root))
            yield ours
            ours.send(None)


def one_round(pipe: Connection) -> float:
    time.sleep(0.5)  # Lets the other side's prefetching finish.
    pipe.send(True)
    return float(pipe.recv())  # Its cost would leave out the readers, which are Ray's children.


def install(ref: str, target: Path) -> None:
    """Builds that commit's kernels too, or its side would fall back to the slower back end."""
    archive = ["git", "archive", ref]
    packed = subprocess.run(archive, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["tar", "-x"], cwd=checkout, input=packed, check=True)
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", str(target)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, checkout], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref", nargs="?", default="HEAD", help="the commit to compare with")
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(Connection(options.serve))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        root = Path(scratch)
        install(options.ref, root / "earlier")
        formats.write_formats(images.photos_in(options.data, scratch), root / "images")
        tables.write_rows(root / "rows")
        next_item.write_histories(root / "histories", files=16, histories=5000)
        language.write_tokenized(root)
        start_ray()
        trees = {options.ref: root / "earlier", "this checkout": REPOSITORY}
        pipes = {name: stack.enter_context(side(tree, root)) for name, tree in trees.items()}
        for work in options.only:
            contenders = {name: partial(one_round, pipe) for name, pipe in pipes.items()}
            for name, pipe in pipes.items():
                pipe.send(work)
                contenders[name]()  # Start-up, and a cache's first epoch.
            compare(work, contenders, options.ref, options.rounds, "samples a second")
            for pipe in pipes.values():
                pipe.send(False)


if __name__ == "__main__":
    main()
