"""Read and fully decode everything, and list the bad samples."""

import contextlib
import itertools
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from raydl import arguments, tree
from raydl.cli.detect import Data
from raydl.columns import Columns, Samples, as_rows
from raydl.errors import DataError, RaydlError, SampleError, StorageError
from raydl.failure import Failure, attempt
from raydl.reading.bad_samples import BadSample
from raydl.sources.scratch import Scratch
from raydl.sources.stream import Observer
from raydl.transforms.pixels import encoded, ops

BAD_DATA = (DataError, SampleError)
_ROWS_A_PART = 32
Advance = Callable[[int], Any]


def add_arguments(parser: ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--threads", type=int, default=cores, help="by default, one for each core")


def run(data: Data, options: Namespace) -> dict[str, Any]:
    pool = ThreadPoolExecutor(arguments.integer("--threads", options.threads, 1))
    total = None if data.is_stream else len(data.source)
    check = _check_file if data.is_stream else _check_range
    try:
        with tqdm(total=total, desc="Checking", unit=" samples", disable=None, leave=False) as bar:
            found = list(pool.map(partial(check, data, bar.update), _parts(data)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    bad = [asdict(sample) for _, own in found for sample in own]
    return {"samples": sum(count for count, _ in found), "bad_samples": bad}


def as_text(result: dict[str, Any]) -> str:
    bad = [str(BadSample(**sample)) for sample in result["bad_samples"]]
    return "\n".join([*bad, f"{result['samples']:,} samples checked, {len(bad) or 'none'} bad."])


def _parts(data: Data) -> Iterator[Any]:
    """File numbers of a stream. Otherwise ranges, which follow the chunks where there are any."""
    if data.is_stream:
        return iter(range(len(data.files)))
    total = len(data.source)
    if data.source._is_chunked:
        bounds = np.unique(np.cumsum([0, *data.source._chunks().sizes])).tolist()
    else:
        bounds = [*range(0, total, _ROWS_A_PART), total]
    return itertools.starmap(np.arange, itertools.pairwise(bounds))


def _check_range(data: Data, advance: Advance, indices: np.ndarray) -> tuple[int, list[BadSample]]:
    with contextlib.closing(Scratch()) as scratch:
        try:
            data.source._prepare(indices, scratch)
            samples = data.source._read(indices, indices.astype(np.uint64), scratch)
            bad = _bad_among(data, samples, indices)
        except DataError as error:  # A whole chunk is damaged. It is listed once.
            bad = [BadSample.of(data.source._error(int(indices[0]), Failure(error)))]
    advance(len(indices))
    return len(indices), bad


class _Tally(Observer):
    def __init__(self, advance: Advance) -> None:
        self.count, self._advance = 0, advance
        self.bad: list[BadSample] = []

    def scanned(self, count: int, bad: list[SampleError]) -> None:
        self.count += count
        self.bad += map(BadSample.of, bad)
        self._advance(count)


def _check_file(data: Data, advance: Advance, file: int) -> tuple[int, list[BadSample]]:
    tally = _Tally(advance)
    with contextlib.closing(Scratch()) as scratch:
        try:
            for _, samples, origins in data.source._survivors(file, 0, 0, scratch.fetcher, tally):
                tally.bad += _bad_among(data, samples, origins)
        except StorageError:
            raise
        except RaydlError as error:  # The rest of this file is lost, but the others can be read.
            tally.bad.append(BadSample(tally.count, str(data.files[file]), str(error)))
    return tally.count, sorted(tally.bad, key=lambda sample: sample.index)


def _bad_among(data: Data, samples: Samples, indices: np.ndarray) -> list[BadSample]:
    if isinstance(samples, Columns) and not data.image_fields:
        return []
    fields = tree.Fields(data.image_fields) if data.image_fields else None
    outcomes = (
        sample
        if isinstance(sample, Failure) or not fields
        else attempt(_decode_all, sample, fields)
        for sample in as_rows(samples)
    )
    return [
        BadSample.of(data.source._error(index, outcome))
        for index, outcome in zip(indices.tolist(), outcomes, strict=True)
        if isinstance(outcome, Failure)
    ]


def _decode_all(sample: tree.Tree, fields: tree.Fields) -> None:
    for path, leaf in tree.leaves(sample):
        if fields.matching(path):
            if not isinstance(leaf, bytes):
                raise encoded.BadImage(f"{tree.dotted(path)!r} holds {leaf!r:.40}, not an image")
            file = encoded.read_header(leaf)
            encoded.check_pixel_count(file.size, encoded.MAX_PIXELS)
            encoded.decode_with_pillow(file, "RGB", ops.Crop(0, 0, *file.size))
