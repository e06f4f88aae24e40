"""Measure how fast this data loads on the running Ray cluster, or else on this machine."""

import contextlib
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from raydl import transforms as T
from raydl.cli.detect import Found, open_data
from raydl.cli.target import Target
from raydl.core import arguments
from raydl.errors import DataError
from raydl.loader import Loader
from raydl.readers import Readers


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=15, help="after the first batch; 15")
    parser.add_argument(
        "--batch-size", type=int, help="64 for images, 8 for videos, otherwise 4096"
    )
    parser.add_argument("--size", type=int, default=224, help="of the random crops; 224")
    parser.add_argument("--max-side", type=int, help="as in Decode(max_side=...)")
    parser.add_argument("--readers", type=int, help="as in Readers(per_shard=...)")
    parser.add_argument("--threads", type=int, help="for each reader")
    parser.add_argument("--cache", help="a size, such as 8GB")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--placement", choices=("local", "spread"), default="local")


def run(options: Namespace) -> dict[str, Any]:
    found = open_data(Target.of(options))
    seconds = arguments.number("--seconds", options.seconds, 0)
    with _loader(found, options) as loader, contextlib.redirect_stdout(sys.stderr):  # Ray prints.
        batches = _endless(loader)
        next(batches)
        ends = time.monotonic() + seconds
        with tqdm(desc="Loading", unit=" batches", disable=None, leave=False) as bar:
            while time.monotonic() < ends:
                next(batches)
                bar.update()
        return {**loader.metrics(), "report": loader.stats()}


def as_text(result: dict[str, Any]) -> str:
    return result["report"]


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        batch = None
        for batch in loader:
            yield batch
        if batch is None:
            raise DataError(f"{loader!r} has no samples.")


def _loader(found: Found, options: Namespace) -> Loader:
    steps: list[Any] = []
    if found.image_fields or found.video_fields or found.cameras:
        steps, fields = found.decoding(options.max_side)
        steps += [
            T.RandomResizedCrop(options.size, field=fields),
            T.RandomHorizontalFlip(field=fields),
        ]
    usual = 64 if found.image_fields or found.cameras else 8 if found.video_fields else 4096
    return Loader(
        found.source,
        global_batch_size=usual if options.batch_size is None else options.batch_size,
        transform=steps,
        collate=found.uneven_fields(),
        on_error="replace",
        readers=Readers(
            per_shard=options.readers,
            threads=options.threads,
            device=options.device,
            placement=options.placement,
            cache=options.cache,
        ),
    )
