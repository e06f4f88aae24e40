"""Read and fully decode everything, and list the bad samples."""

import contextlib
import itertools
from argparse import ArgumentParser, Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from raydl.cli.detect import Found, files_at, images_in, open_data, videos_in
from raydl.cli.target import Target
from raydl.core import arguments
from raydl.core.bad_samples import BadSample
from raydl.core.columns import Columns
from raydl.core.failure import Failure, attempt
from raydl.data.base import IndexedData
from raydl.errors import BadImage, DataError, RaydlError, SampleError, StorageError
from raydl.imaging import encoded, ops
from raydl.media import Limits
from raydl.runtime.cores import share_here
from raydl.sources.stream.files import FileStream
from raydl.storage.context import ReadContext
from raydl.transforms.internal.media import content_of

_ROWS_A_PART = 32
Advance = Callable[[int], Any]


class _Tally:
    def __init__(self, advance: Advance = int) -> None:
        self.count, self._advance = 0, advance
        self.bad: list[BadSample] = []
        self.images: Counter[str] = Counter()  # By field.
        self.videos: Counter[str] = Counter()

    def scanned(self, count: int, bad: list[SampleError]) -> None:
        self.count += count
        self.bad += map(BadSample.of, bad)
        self._advance(count)


def add_arguments(parser: ArgumentParser) -> None:
    cores = share_here()
    parser.add_argument("--threads", type=int, default=cores, help="by default, one for each core")


def run(options: Namespace) -> dict[str, Any]:
    threads = arguments.integer("--threads", options.threads, 1)
    target = Target.of(options)
    try:
        tallies = _check(open_data(target), threads)
    except DataError as error:  # One damaged file must not hide the others.
        format, files = files_at(target)
        tallies = []
        for file in files:
            tallies += _check_alone(Target(str(file), format, delimiter=target.delimiter), threads)
        if not any(tally.bad for tally in tallies):  # They only fail to fit together.
            raise error from None
    return {
        "samples": sum(tally.count for tally in tallies),
        "images": dict(sum((tally.images for tally in tallies), Counter())),
        "videos": dict(sum((tally.videos for tally in tallies), Counter())),
        "bad_samples": [asdict(sample) for tally in tallies for sample in tally.bad],
    }


def as_text(result: dict[str, Any]) -> str:
    bad = [str(BadSample(**sample)) for sample in result["bad_samples"]]
    kinds = [kind for kind in ("images", "videos") if result[kind]] or ["images"]
    counts = (", ".join(f"{n:,} in {name!r}" for name, n in result[k].items()) for k in kinds)
    found = (f"{k.title()} found: {own or 'none'}." for k, own in zip(kinds, counts, strict=True))
    verdict = f"{result['samples']:,} samples checked, {len(bad) or 'none'} bad."
    return "\n".join([*bad, " ".join([verdict, *found])])


def _check_alone(file: Target, threads: int) -> list[_Tally]:
    try:
        return _check(open_data(file), threads)
    except DataError as error:
        tally = _Tally()
        tally.bad.append(BadSample(0, file.path, str(error)))
        return [tally]


def _check(found: Found, threads: int) -> list[_Tally]:
    data, pool = found.data, ThreadPoolExecutor(threads)
    total = None if isinstance(data, FileStream) else len(data)
    try:
        with tqdm(total=total, desc="Checking", unit=" samples", disable=None, leave=False) as bar:
            if isinstance(data, FileStream):
                files = range(len(data.files))
                return list(pool.map(partial(_check_file, found, data, bar.update), files))
            return list(pool.map(partial(_check_range, found, data, bar.update), _ranges(data)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ranges(data: IndexedData) -> Iterable[range]:
    """They follow the chunks, where there are any."""
    if data.traits.is_chunked:
        bounds = np.unique(np.cumsum([0, *data.chunks().sizes])).tolist()
    else:
        bounds = [*range(0, len(data), _ROWS_A_PART), len(data)]
    return itertools.starmap(range, itertools.pairwise(bounds))


def _check_range(found: Found, data: IndexedData, advance: Advance, rows: range) -> _Tally:
    tally, indices = _Tally(advance), np.arange(rows.start, rows.stop)
    with contextlib.closing(ReadContext()) as context:
        context.lazy_fields = found.video_fields
        try:
            data.prefetch(indices, context)
            _examine(found, data.read(indices, indices.astype(np.uint64), context), indices, tally)
        except DataError as error:  # A whole chunk is damaged. It is listed once.
            tally.bad.append(BadSample.of(data.error(rows.start, Failure(error))))
    tally.scanned(len(rows), [])
    return tally


def _check_file(found: Found, data: FileStream, advance: Advance, file: int) -> _Tally:
    tally = _Tally(advance)
    with contextlib.closing(ReadContext()) as context:
        try:
            for rows in data.scan(context, tally.scanned, [file]):
                _examine(found, rows.columns, rows.ids, tally)
        except StorageError:
            raise
        except RaydlError as error:  # The rest of this file is lost, but the others can be read.
            tally.bad.append(BadSample(tally.count, str(data.files[file]), str(error)))
    tally.bad.sort(key=lambda sample: sample.index)
    return tally


def _examine(found: Found, samples: Columns, indices: np.ndarray, tally: _Tally) -> None:
    if samples.is_flat and not (found.image_fields or found.video_fields):
        return
    for index, sample in zip(indices.tolist(), samples.rows(), strict=True):
        if not isinstance(sample, Failure):
            images = images_in(sample, found.image_fields)
            tally.images.update({name: len(files) for name, files in images.items()})
            videos = videos_in(sample, found.video_fields)
            tally.videos.update({name: len(files) for name, files in videos.items()})
            sample = attempt(_decode_all, images) or attempt(_play_all, videos)
        if isinstance(sample, Failure):
            tally.bad.append(BadSample.of(found.data.error(index, sample)))


def _decode_all(images: dict[str, list[Any]]) -> None:
    for name, files in images.items():
        for data in files:
            if not isinstance(data, bytes):
                raise BadImage(f"{name!r} holds {data!r:.40}, not an image")
            file = encoded.read_header(data)
            encoded.check_pixel_count(file.size, encoded.MAX_PIXELS)
            encoded.decode_with_pillow(file, "RGB", ops.Crop(0, 0, *file.size))


def _play_all(videos: dict[str, list[Any]]) -> None:
    for file in itertools.chain.from_iterable(videos.values()):
        from raydl.media.video import Clip, Video

        video = Video.of(content_of(file), Limits())
        deque(Clip(video, range(len(video.index))), 0)
