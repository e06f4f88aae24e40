"""Finds out what lies at a path."""

import contextlib
import re
from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

from raydl import arguments, collate, schema, sources, tree
from raydl.columns import as_rows
from raydl.errors import ArgumentError
from raydl.failure import Failure, attempt
from raydl.sources.formats.compression import compression_of
from raydl.sources.image_folder import EXTENSIONS
from raydl.sources.storage.fetcher import Fetcher, Span
from raydl.sources.storage.listing import File, Listing, list_files
from raydl.sources.storage.retries import Patience
from raydl.sources.storage.stores import Locator
from raydl.sources.streaming.formats import NAMES
from raydl.transforms.pixels.encoded import read_header

FORMATS = ("images", *NAMES)
_INDEXED = {"parquet": sources.Parquet, "tar": sources.WebDataset, "tfrecord": sources.TFRecord}
_EXAMPLES = 16


class Data:
    def __init__(self, format: str, source: Any, files: Listing) -> None:
        self.format, self.source, self.files = format, source, files
        self.is_stream = isinstance(source, sources.Stream)

    def examples(self, count: int) -> list[tree.Tree]:
        """Good samples from all over the source, or from the start of a stream."""
        if self.is_stream:
            with contextlib.closing(Fetcher(Patience(3))) as fetcher:
                blocks = (samples for _, samples, _ in self.source._all_survivors(fetcher))
                return as_rows(next(filter(len, blocks), [])[:count])
        total = min(len(self.source), count) if self.source._is_chunked else len(self.source)
        places = range(0, total, -(-total // count))
        found = (attempt(self.source.__getitem__, index) for index in places)
        return [sample for sample in found if not isinstance(sample, Failure)]

    @cached_property
    def image_fields(self) -> list[str]:
        if self.format == "images":
            return ["image"]
        return sorted(
            {
                tree.dotted(tuple(part for part in path if isinstance(part, str)))
                for sample in self.examples(_EXAMPLES)
                for path, leaf in tree.leaves(sample)
                if isinstance(leaf, bytes) and not isinstance(attempt(read_header, leaf), Failure)
            }
        )

    def uneven_fields(self) -> dict[str, Any] | None:
        """Collators for the fields whose shape varies."""
        samples = self.examples(8 * _EXAMPLES)
        shapes: defaultdict[str, set[Any]] = defaultdict(set)
        for sample in samples:
            for name, value in sample.items():
                shapes[name].add(str(schema.infer(value)))
        return {name: collate.List() for name, own in shapes.items() if len(own) > 1} or None


def open_data(path: str, format: str | None) -> Data:
    files, _ = list_files(path, None, ".")
    weights: Counter[str | None] = Counter()
    for number in range(len(files)):
        weights[_format_by_name(files.paths[number])] += int(files.sizes[number]) + 1
    format = format or max(weights, key=lambda name: weights[name] if name else -1)
    named = (files[n] for n in range(len(files)) if _format_by_name(files.paths[n]) == format)
    start = _start(next(named, files[int(files.sizes.argmax())]))
    format = format or _format_by_content(start)
    if format is None:
        raise ArgumentError(
            f"Cannot tell the format of {files}. Choose --format from {arguments.listed(FORMATS)}."
        )
    if format == "images":
        return _images(path, files)
    if format in _INDEXED and not compression_of(start):
        source = _INDEXED[format](path)
    else:
        source = sources.Stream(path, shuffle_buffer=0, format=format)
    return Data(format, source, source._files)


def _images(path: str, files: Listing) -> Data:
    store, inside = Locator()(path)
    if (found := store.stat(inside)) and found.size is None:
        folder = sources.ImageFolder(path)
        return Data("images", folder, folder._files)
    table = {"path": [str(files[number]) for number in range(len(files))]}
    return Data("images", sources.Table(table, files={"image": "{path}"}), files)


def _format_by_name(path: str) -> str | None:
    name = path.rpartition("/")[2].lower()
    if name.endswith(EXTENSIONS):
        return "images"
    return next((format for format, pattern in NAMES.items() if re.search(pattern, name)), None)


def _format_by_content(start: bytes) -> str | None:
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[257:262] == b"ustar":
        return "tar"
    # A length below 4 GB and its checksum, then the tag of an Example's first field.
    return "tfrecord" if start[4:8] == bytes(4) and start[12:13] in (b"\x0a", b"\x12") else None


def _start(file: File) -> bytes:
    with contextlib.closing(Fetcher(Patience(3))) as fetcher:
        return fetcher.read_one(Span(file, 0, min(file.size or 0, 512)))
