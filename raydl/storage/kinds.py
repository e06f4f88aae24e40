"""The kinds of data that raydl reads, how each is recognized, and which source reads it.

To add a format, add a row to `KINDS`. The command line then opens it as `Source(path, split=...)`,
and every source whose `__init__` is marked `@reads(...)` names it in its errors.
"""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from raydl.storage import coco_files
from raydl.storage.data_files import first_bytes, is_bookkeeping, is_leftover
from raydl.storage.listing import File
from raydl.storage.media_files import IMAGES, VIDEOS
from raydl.storage.names import extension_of, format_of
from raydl.storage.stores import Entry, Store

IMAGE_FOLDERS = ("images", "image", "imgs", "img")
PARTNER_FOLDERS = ("masks", "mask", "labels", "label", "captions")
_MEGATRON = rb"\AMMIDIDX"
_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")
_MOST_OPENED = 4
_BYTES_SEARCHED = 64 << 10


@dataclass(frozen=True)
class Kind:
    """One format, or one way to lay out a folder.

    Attributes:
        source: The name of the class in `raydl.sources` that reads it.
        description: It completes "The path holds ...".
        extensions: Those of its files, unless `format_of` knows them.
        markers: What its folder directly holds. Each marker is enough by itself, and lists
            wildcard patterns, in lower case and divided by spaces, that must all match.
        contents: For a pattern of the markers that proves little, what such a file must contain.
        find: In the place of markers, it returns the files that show a path to be of this kind.
        other_source: One that may suit the same files better.
    """

    source: str
    description: str
    extensions: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    contents: Mapping[str, bytes] = field(default_factory=dict)
    find: Callable[[Store, str], list[Entry]] | None = None
    other_source: str | None = None


def _lerobot_info(store: Store, path: str) -> list[Entry]:
    info = store.stat(f"{path}/meta/info.json") if store.can_list else None
    if info and info.size and _one_contains(store, [info], rb'"codebase_version"'):
        return [info]
    return []


# By the names that `--format` takes. Of several whose markers match, the first counts.
KINDS = {
    "lerobot": Kind("LeRobot", "a LeRobot dataset", find=_lerobot_info),
    "mds": Kind(
        "MDS",
        "shards of Mosaic Streaming",
        markers=("index.json",),
        contents={"index.json": rb'"format": *"mds"'},
    ),
    "zarr": Kind(
        "ArrayFiles", "Zarr arrays", markers=("zarr.json", ".zarray", ".zgroup", "*.zarr")
    ),
    "megatron": Kind(
        "Tokens",
        "Megatron's token files",
        markers=("*.idx *.bin",),
        contents={"*.idx": _MEGATRON},
    ),
    "voc": Kind(
        "Voc",
        "VOC annotations",
        extensions=(".xml",),
        markers=("annotations jpegimages", "annotations imagesets", "*.xml *.[jp][pn]*g"),
        contents={"*.xml": rb"<annotation[ >]"},
    ),
    "yolo": Kind(
        "Yolo",
        "YOLO data",
        extensions=(".yaml", ".yml"),
        markers=("*.y*ml",),
        contents={"*.y*ml": rb"(?m)^(\xef\xbb\xbf)?(names|nc) *:"},
    ),
    "coco": Kind("Coco", "COCO annotations", find=coco_files.annotation_files),
    "paired": Kind(
        "PairedFiles",
        "images with their masks or labels",
        markers=tuple(
            f"{images} {partners}" for images in IMAGE_FOLDERS for partners in PARTNER_FOLDERS
        ),
    ),
    "delta": Kind("Delta", "a Delta table", markers=("_delta_log",)),
    "lance": Kind("Lance", "a Lance table", markers=("_versions data",)),
    "arrow": Kind("Arrow", "Arrow files", extensions=(".arrow", ".arrows", ".feather", ".ipc")),
    "images": Kind("ImageFolder", "images"),
    "videos": Kind("VideoFolder", "videos"),
    "parquet": Kind("Parquet", "Parquet files"),
    "tfrecord": Kind("TFRecord", "TFRecord files"),
    "tar": Kind("WebDataset", "tar files"),
    "zip": Kind("WebDataset", "zip archives", extensions=(".zip",), other_source="ImageFolder"),
    "arrays": Kind(
        "ArrayFiles", "arrays", extensions=(".npy", ".safetensors", ".h5", ".hdf5", ".hdf", ".he5")
    ),
    "tokens": Kind("Tokens", "token files"),  # Too many other files are named `.bin`.
    "jsonl": Kind("Stream", "JSON", other_source="Table"),
    "csv": Kind("Stream", "CSV files", other_source="Table"),
    "text": Kind("Stream", "text files"),
}


def format_of_folder(store: Store, path: str) -> str | None:
    """Returns the format whose markers the folder holds, or that which a prefix or file is of."""
    found = store.stat(path) if store.can_list else None
    if found is None or found.size is not None:
        prefix = re.sub(r"\.(bin|idx)$", "", path)
        index = store.stat(f"{prefix}.idx") if store.can_list else None
        if index and _one_contains(store, [index], _MEGATRON):
            return "megatron"
        finders = {format: kind.find for format, kind in KINDS.items() if kind.find}
        return next((format for format, find in finders.items() if find(store, path)), None)
    entries = store.walk(path, lambda name: False, deep=False)
    children = {each.path.lower(): each._replace(path=f"{path}/{each.path}") for each in entries}
    for format, kind in KINDS.items():
        if kind.find and kind.find(store, path):
            return format
        for marker in kind.markers:
            matches = {pattern: fnmatch.filter(children, pattern) for pattern in marker.split()}
            if all(matches.values()) and all(
                _one_contains(store, [children[name] for name in matches[pattern]], content)
                for pattern, content in kind.contents.items()
                if pattern in matches
            ):
                return format
    return None


def _one_contains(store: Store, files: Sequence[Entry], content: bytes) -> bool:
    starts = (first_bytes(store, file, _BYTES_SEARCHED) for file in sorted(files)[:_MOST_OPENED])
    return any(re.search(content, start) for start in starts)


def paired_folders(names: Sequence[str]) -> list[str]:
    """Returns the folder of images and then its partners, if these names have both."""
    images = [name for name in names if name.lower() in IMAGE_FOLDERS]
    partners = [name for name in names if name.lower() in PARTNER_FOLDERS]
    return [images[0], *partners] if images and partners else []


def format_of_file(file: File) -> str | None:
    """Returns the format that a file is named for."""
    if VIDEOS.includes(file):
        return "videos"
    if IMAGES.includes(file):
        return "images"
    if _MDS_SHARD.search(file.path):
        return "mds"
    extension = extension_of(file.path)
    for format, kind in KINDS.items():
        if extension in kind.extensions:
            return format
    return format_of(file.path)


def bytes_by_format(files: Iterable[File]) -> Counter[str]:
    weights: Counter[str] = Counter()
    for file in files:
        if format := format_of_file(file):
            weights[format] += (file.size or 0) + 1
    # Beside other data, these are most likely the download that they came in, and their features.
    for format in weights.keys() & {"zip", "arrays"}:
        weights[format] //= 10
    return weights


def files_below(store: Store, path: str, most: int | None = None) -> list[File]:
    """Returns the file at a path, or those below it, whether or not they are one dataset."""
    found = store.stat(path)
    if found is None:
        return []
    if found.size is not None:
        return [File(store, path, found.size, found.modified)]
    entries = store.walk(path, lambda name: is_bookkeeping(name) or is_leftover(name))
    files = (each for each in entries if each.size is not None)
    return [
        File(store, f"{path}/{each.path}", each.size, each.modified)
        for each in itertools.islice(files, most)
    ]
