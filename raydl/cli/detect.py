"""Finds out what lies at a path."""

import contextlib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from raydl import collate, media, sources
from raydl import transforms as T
from raydl.core import arguments, schema, tree
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, RaydlWarning
from raydl.formats import registry
from raydl.formats.class_files import EXTENSIONS, ClassFileData
from raydl.formats.compression import compression_of
from raydl.formats.data import IndexedData
from raydl.imaging.encoded import read_header
from raydl.media.framing import is_video
from raydl.order.streams.files import FileStream
from raydl.sources.base import BuiltInSource, data_of, stream_data
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing, list_files
from raydl.storage.names import format_of
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import Entry, Locator

FORMATS = ("images", "videos", *registry.FORMATS)
_INDEXED = {"parquet": sources.Parquet, "tar": sources.WebDataset, "tfrecord": sources.TFRecord}
EXAMPLES = 100
_IMAGE_NAMES = {"image", "images", "img", "photo", "encoded", *(each[1:] for each in EXTENSIONS)}
_VIDEO_NAMES = {"video", *(each[1:] for each in media.VIDEO_EXTENSIONS)}


class Found:
    """What lies at a path, opened as the source that suits it."""

    def __init__(self, format: str, source: sources.Source | sources.Stream) -> None:
        self.format, self.source = format, source
        data = stream_data(source) if isinstance(source, sources.Stream) else data_of(source)
        assert isinstance(data, FileStream | IndexedData)
        self.data: FileStream | IndexedData = data
        self.files: Listing = self.data.files  # type: ignore[union-attr]

    @cached_property
    def examples(self) -> list[tree.Tree]:
        """Good samples from all over the source, or from the start of a stream."""
        if isinstance(self.data, FileStream):
            with contextlib.closing(ReadContext(retries=RetryPolicy(3))) as context:
                first = next(self.data.scan(context), None)
                return first.columns[:EXAMPLES].rows() if first else []
        assert isinstance(self.source, sources.Source)
        total = min(len(self.data), EXAMPLES) if self.data.is_chunked else len(self.data)
        places = range(0, total, -(-total // EXAMPLES))
        if self.format == "videos":  # They may be huge.
            context = ReadContext()
            context.lazy_fields = ["video"]
            return list(self.data.samples(np.array(places), context))
        found = (attempt(self.source.__getitem__, index) for index in places)
        return [sample for sample in found if not isinstance(sample, Failure)]

    @cached_property
    def video_fields(self) -> list[str]:
        if self.format == "videos":
            return ["video"]
        names = sorted({name for sample in self.examples for name in videos_in(sample)})
        if names:
            media.require_pyav("Reading videos")
        return names

    @cached_property
    def image_fields(self) -> list[str]:
        if self.format == "images":
            return ["image"]
        return sorted({name for sample in self.examples for name in images_in(sample)})

    def decoding(self, max_side: int | None) -> tuple[list[Any], list[str]]:
        """The transforms that decode the images or videos, and the fields that then hold them."""
        if self.video_fields and not self.image_fields:
            rename = T.Rename(dict.fromkeys(self.video_fields, "video"))
            is_one = all(len(videos_in(sample, self.video_fields)) == 1 for sample in self.examples)
            fields = ["video"] if is_one else self.video_fields
            return [*[rename] * is_one, T.DecodeVideo(fields)], fields
        if all(set(images_in(sample)) == set(self.image_fields) for sample in self.examples):
            return [T.Decode(self.image_fields, max_side=max_side)], self.image_fields
        # As in a tar file of both JPEGs and PNGs.
        return [T.Map(_with_one_image), T.Decode(max_side=max_side)], ["image"]

    def uneven_fields(self) -> dict[str, Any] | None:
        """Collators for the fields whose shape varies."""
        shapes: defaultdict[str, set[Any]] = defaultdict(set)
        for sample in self.examples:
            for name, value in sample.items():
                shapes[name].add(str(schema.infer(value)))
        uneven = (name for name, own in shapes.items() if len(own) > 1)
        decoded = {*self.image_fields, *self.video_fields}
        return {name: collate.List() for name in uneven if name not in decoded} or None


def images_in(sample: tree.Tree, known: Collection[str] = ()) -> dict[str, list[Any]]:
    """By field, the values that are images, or that should be by the field's name."""
    return _files_in(sample, known, _IMAGE_NAMES, _is_image)


def videos_in(sample: tree.Tree, known: Collection[str] = ()) -> dict[str, list[Any]]:
    return _files_in(sample, known, _VIDEO_NAMES, is_video)


def _files_in(
    sample: tree.Tree, known: Collection[str], names: set[str], is_one: Callable[[bytes], bool]
) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for path, leaf in tree.leaves(sample):
        name = tree.dotted(tuple(part for part in path if isinstance(part, str)))
        is_named = re.split(r"[./]", name.lower())[-1] in names
        if name in known or (isinstance(leaf, bytes) and (is_named or is_one(leaf))):
            found[name].append(leaf)
    return found


def files_at(path: str, format: str | None) -> tuple[str | None, list[File]]:
    """The format that most bytes are named for, and its files; or all, if none is so named."""
    with warnings.catch_warnings(action="ignore", category=RaydlWarning):  # The source warns.
        files = list_files(path, None, lambda _: True)
    formats = [_format_by_name(name) for name in files.paths]
    weights: Counter[str | None] = Counter()
    for own, size in zip(formats, files.sizes.tolist(), strict=True):
        weights[own] += size + 1
    format = format or max(weights, key=lambda name: weights[name] if name else -1)
    named = [number for number, own in enumerate(formats) if own == format]
    return format, [files[number] for number in named or range(len(files))]


def open_data(path: str, format: str | None, delimiter: str | None = None) -> Found:
    format, files = files_at(path, format)
    start = _start(max(files, key=lambda file: file.size or 0))
    format = format or _format_by_content(start)
    if format is None:
        raise ArgumentError(
            f"Cannot tell the format of {path}. Choose --format from {arguments.listed(FORMATS)}."
        )
    if format in ("images", "videos"):
        return _folder(format, path, files)
    if format in _INDEXED and not compression_of(start):
        return Found(format, _INDEXED[format](path))
    return Found(format, sources.Stream(path, shuffle_buffer=0, format=format, delimiter=delimiter))


def _folder(format: str, path: str, files: list[File]) -> Found:
    store, inside = Locator()(path)
    if format == "videos":
        media.require_pyav("Reading videos")
    if (found := store.stat(inside)) and found.size is None:
        return Found(
            format, (sources.VideoFolder if format == "videos" else sources.ImageFolder)(path)
        )
    listing = Listing.of(store, "", [Entry(file.path, file.size) for file in files])
    data = ClassFileData(path, listing, np.zeros(len(files), int), 0, format.removesuffix("s"))
    return Found(format, BuiltInSource(data))


def _is_image(file: bytes) -> bool:
    return not isinstance(attempt(read_header, file), Failure)


def _with_one_image(sample: dict[str, Any]) -> dict[str, Any]:
    images = images_in(sample)
    others = {name: value for name, value in sample.items() if name not in images}
    return {**others, "image": next((own[0] for own in images.values()), None)}


def _format_by_name(path: str) -> str | None:
    if path.lower().endswith(media.VIDEO_EXTENSIONS):
        return "videos"
    return "images" if path.lower().endswith(EXTENSIONS) else format_of(path)


def _format_by_content(start: bytes) -> str | None:
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[257:262] == b"ustar":
        return "tar"
    # A length below 4 GB and its checksum, then the tag of an Example's first field.
    return "tfrecord" if start[4:8] == bytes(4) and start[12:13] in (b"\x0a", b"\x12") else None


def _start(file: File) -> bytes:
    with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
        return fetcher.read_one(Span(file, 0, min(file.size or 0, 512)))
