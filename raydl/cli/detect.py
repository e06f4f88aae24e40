"""Finds out what lies at a path."""

import contextlib
import inspect
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from raydl import collate, media, sources
from raydl import transforms as T
from raydl.cli import coco_layout, token_files
from raydl.cli.target import Target
from raydl.core import arguments, schema, tree
from raydl.core.failure import Failure, attempt
from raydl.data.base import IndexedData
from raydl.errors import ArgumentError, PathError
from raydl.formats import registry
from raydl.formats.compression import compression_of
from raydl.formats.zip.folder import ZipFolder, archive_at
from raydl.imaging.encoded import read_header
from raydl.media.framing import is_video
from raydl.sources.base import BuiltInSource, data_of, stream_data
from raydl.sources.detection import DetectionData
from raydl.sources.folders import ClassFileData
from raydl.sources.stream.files import FileStream
from raydl.storage import kinds
from raydl.storage.class_folders import subfolders
from raydl.storage.context import ReadContext
from raydl.storage.data_files import first_bytes
from raydl.storage.listing import File, Listing, list_files, survey
from raydl.storage.media_files import IMAGES, VIDEOS
from raydl.storage.names import format_of_content
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import Entry, Locator

FORMATS = tuple(dict.fromkeys([*kinds.KINDS, *registry.FORMATS]))
EXAMPLES = 100
_LEAST_SHARE_OF_LONE_FILES = 0.75
_IMAGE_NAMES = {"image", "images", "img", "photo", "encoded"}
_IMAGE_NAMES.update(each[1:] for each in IMAGES.extensions)
_VIDEO_NAMES = {"video", *(each[1:] for each in VIDEOS.extensions)} - {"ts"}  # Or a timestamp.


class Found:
    """What lies at a path, opened as the source that suits it."""

    def __init__(self, format: str, source: sources.Source | sources.Stream, path: str) -> None:
        self.format = format
        self.source = source
        data = stream_data(source) if isinstance(source, sources.Stream) else data_of(source)
        assert isinstance(data, FileStream | IndexedData)
        self.data: FileStream | IndexedData = data
        self._path = path

    @cached_property
    def listings(self) -> list[Listing]:
        """The source's files or, if it keeps no list of them, all those at the path."""
        if listings := self.data.listings():
            return listings
        store, inside = Locator()(self._path)
        if files := kinds.files_below(store, inside):
            return [Listing.of(store, "", [Entry(file.path, file.size) for file in files])]
        return [survey(self._path)]

    @cached_property
    def examples(self) -> list[tree.Tree]:
        """Good samples from all over the source, or from the start of a stream."""
        if isinstance(self.data, FileStream):
            with contextlib.closing(ReadContext(retries=RetryPolicy(3))) as context:
                first = next(self.data.scan(context), None)
                return first.columns[:EXAMPLES].rows() if first else []
        assert isinstance(self.source, sources.Source)
        total = min(len(self.data), EXAMPLES) if self.data.traits.is_chunked else len(self.data)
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

    @property
    def cameras(self) -> list[str]:
        """A robot's fields of images, which may be files or frames that are decoded already."""
        return self.source.cameras if isinstance(self.source, sources.LeRobot) else []

    def decoding(self, max_side: int | None) -> tuple[list[Any], list[str]]:
        """The transforms that decode the images or videos, and the fields that then hold them."""
        if self.cameras:
            return [T.Decode(self.cameras, max_side=max_side)], self.cameras
        if self.video_fields and not self.image_fields:
            rename = T.Rename(dict.fromkeys(self.video_fields, "video"))
            is_one = all(len(videos_in(sample, self.video_fields)) == 1 for sample in self.examples)
            fields = ["video"] if is_one else self.video_fields
            return [*[rename] * is_one, T.DecodeVideo(fields)], fields
        if isinstance(self.data, DetectionData):
            return [T.Decode(boxes="boxes", per_box=["labels"], max_side=max_side)], ["image"]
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
        decoded = {*self.image_fields, *self.video_fields, *self.cameras}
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


def files_at(target: Target) -> tuple[str | None, list[File]]:
    """Returns the target's format, and those of its files that can each be opened alone."""
    if marked := _marked_format(target):
        return marked, []
    if _zipped_media(target):
        return target.format, []
    format, _ = _main_format(target.path, target.format)
    if format in ("mds", "voc", "yolo"):
        return format, []
    files = list_files(
        target.path, None, lambda file: kinds.format_of_file(file) == format, target.split
    )
    return format, _named_for(format, files)


def open_data(target: Target) -> Found:
    found = _open(target)
    if not isinstance(found.source, sources.Tokens) and (target.length or target.dtype):
        raise ArgumentError("--length and --dtype are for token files, with --format tokens.")
    return found


def _open(target: Target) -> Found:
    if marked := _marked_format(target):
        return _whole_folder(marked, target)
    if zipped := _zipped_media(target):
        return _folder(zipped, target)
    try:
        format, files = _main_format(target.path, target.format)
    except PathError:
        if index := token_files.lone_index(target.path):
            return _whole_folder("megatron", target._replace(path=index))
        raise
    largest = max(files, key=lambda file: file.size or 0)
    start = first_bytes(largest.store, Entry(largest.path, largest.size, largest.modified))
    format = format or format_of_content(start)
    if format == "tokens" or (not target.format and token_files.look_like_tokens(files, format)):
        _refuse_folder_options(target)
        return Found("tokens", token_files.open_windows(target, files), target.path)
    if format is None or format not in FORMATS:
        raise ArgumentError(
            f"Cannot tell the format of {target.path}. Choose --format from "
            f"{arguments.listed(FORMATS, len(FORMATS))}."
        )
    if format in ("images", "videos"):
        return _folder(format, target)
    has_index = format in kinds.KINDS and kinds.KINDS[format].source != "Stream"
    if format not in registry.FORMATS or (has_index and not compression_of(start)):
        return _indexed(format, target)
    _refuse_folder_options(target)
    stream = sources.Stream(
        target.path, shuffle_buffer=0, split=target.split, format=format, delimiter=target.delimiter
    )
    return Found(format, stream, target.path)


def _marked_format(target: Target) -> str | None:
    """Returns the format if it is that of a whole folder, whose files mean nothing one by one."""
    if target.format is None:
        return kinds.format_of_folder(*Locator()(target.path))
    kind = kinds.KINDS.get(target.format)
    return target.format if kind and (kind.markers or kind.find) else None


def _whole_folder(format: str, target: Target) -> Found:
    _refuse_folder_options(target)
    if format == "paired":
        return _paired(target)
    if format == "megatron":
        return Found(format, token_files.open_megatron(target), target.path)
    if format == "coco":
        images, annotations = coco_layout.images_and_annotations(target)
        return Found(format, sources.Coco(images, annotations), images)
    return _indexed(format, target)


def _zipped_media(target: Target) -> str | None:
    """Returns "images" or "videos" for a zip archive in which each such file is a whole sample."""
    if target.format not in (None, "images", "videos"):
        return None
    store, inside = Locator()(target.path)
    archive = archive_at(store, inside)
    if archive is None:
        return None
    if target.format:
        return target.format
    files = kinds.files_below(ZipFolder(archive[0]), inside)
    weights = kinds.bytes_by_format(files)
    format = max(weights, key=weights.__getitem__, default=None)
    stems = {posixpath.splitext(file.path)[0] for file in files}
    has_partners = len(stems) < len(files) * _LEAST_SHARE_OF_LONE_FILES
    return format if format in ("images", "videos") and not has_partners else None


def _paired(target: Target) -> Found:
    store, inside = Locator()(target.path)
    folders = kinds.paired_folders(subfolders(store, inside) if store.stat(inside) else [])
    if not folders:
        raise ArgumentError(f"{target.path} has no folders such as images and masks.")
    fields = {
        name.lower().removesuffix("s"): f"{target.path.rstrip('/')}/{name}" for name in folders
    }
    return Found("paired", sources.PairedFiles(fields, split=target.split), target.path)


def _indexed(format: str, target: Target) -> Found:
    _refuse_folder_options(target)
    source = getattr(sources, kinds.KINDS[format].source)
    if target.split is None:
        return Found(format, source(target.path), target.path)
    if "split" not in inspect.signature(source).parameters:
        raise ArgumentError(f"{target.path} has no splits, so leave --split out.")
    return Found(format, source(target.path, split=target.split), target.path)


def _main_format(path: str, format: str | None) -> tuple[str | None, list[File]]:
    """Returns `format`, or else the format that most bytes are named for, with its files."""
    files = survey(path)
    if format is None:
        weights = kinds.bytes_by_format(files[number] for number in range(len(files)))
        format = max(weights, key=weights.__getitem__, default=None)
    return format, _named_for(format, files)


def _named_for(format: str | None, listing: Listing) -> list[File]:
    """Returns the files whose names tell this format, or all if none does."""
    files = [listing[number] for number in range(len(listing))]
    return [file for file in files if kinds.format_of_file(file) == format] or files


def _folder(format: str, target: Target) -> Found:
    path = target.path
    store, inside = Locator()(path)
    if format == "videos":
        media.require_pyav("Reading videos")
    found = store.stat(inside)
    if (found and found.size is None) or archive_at(store, inside):
        folder = sources.VideoFolder if format == "videos" else sources.ImageFolder
        source = folder(path, target.classes, split=target.split, extensions=target.extensions)
        return Found(format, source, path)
    _refuse_folder_options(target)
    _, files = files_at(target._replace(format=format))
    listing = Listing.of(store, "", [Entry(file.path, file.size) for file in files])
    data = ClassFileData(path, listing, np.zeros(len(files), int), 0, format.removesuffix("s"))
    return Found(format, BuiltInSource(data), path)


def _refuse_folder_options(target: Target) -> None:
    if target.classes is not None or target.extensions is not None:
        raise ArgumentError("--classes and --extensions are for a folder of images or videos.")


def _is_image(file: bytes) -> bool:
    return not isinstance(attempt(read_header, file), Failure)


def _with_one_image(sample: dict[str, Any]) -> dict[str, Any]:
    images = images_in(sample)
    others = {name: value for name, value in sample.items() if name not in images}
    return {**others, "image": next((own[0] for own in images.values()), None)}
