"""Reads the sizes of many stored images from their headers, and keeps them in the index cache.

A folder or an archive has one table there, with a row for each image that was ever asked about.
The row holds a hash of its file's version, so only new and changed files are read again.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from raydl.data.stored_images import ImageFiles, ImageMembers, StoredImages
from raydl.errors import BadImage, DataError
from raydl.formats.options import MAX_RECORD_BYTES
from raydl.formats.zip.members import Packing, PartlyUnpacked
from raydl.imaging.headers import upright_size
from raydl.imaging.ops import Size
from raydl.storage import index_cache
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.index_cache import Index
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import File
from raydl.storage.stores import CONNECTIONS, FIRST_SEEN, Entry
from raydl.storage.stores.base import has_settled
from raydl.storage.threads import in_parallel

NO_SIZE = (0, 0)
_KIND = "sizes"
_STAMP = np.array([1])  # Raise it when the table changes, or a header is read differently.
_NO_VERSION = 0
_UNREAD = (-1, -1)  # The file itself is lost for now, which says nothing about its content.
_IMAGES_A_ROUND = 2048
_IMAGES_TIMED = 16


class _Opened(NamedTuple):
    file: LazyFile
    packing: Packing | None


def upright_sizes(groups: Iterable[StoredImages], count: int) -> np.ndarray:
    """Returns the height and width of each of so many rows, or `NO_SIZE` for a bad sample."""
    sizes = np.zeros((count, 2), np.int32)
    unsaved: list[OSError] = []
    progress = tqdm(desc="Reading image sizes", total=count, unit="image", delay=1)
    with closing(Fetcher()) as fetcher, progress:
        for images in groups:
            sizes[images.rows] = _sizes_of(images, fetcher, progress.update, unsaved.append)
    if unsaved:
        index_cache.warn_of_unsaved(unsaved[0])
    return sizes.clip(min=0)


def _sizes_of(
    images: StoredImages,
    fetcher: Fetcher,
    count_done: Callable[[int], object],
    if_unsaved: Callable[[OSError], None],
) -> np.ndarray:
    place = images.folder if isinstance(images, ImageFiles) else images.archive
    path = index_cache.cache_path(_KIND, place)
    table = index_cache.load(path, _STAMP) or _empty_table()
    names, versions = _names_and_versions(images)
    sizes = _recalled(table, names, versions)
    missing = np.flatnonzero(sizes[:, 0] < 0)
    count_done(len(names) - len(missing))
    if not len(missing):
        return sizes

    try:
        for numbers in _rounds(missing):
            sizes[numbers] = _read_sizes(
                [_opened(images, number, fetcher) for number in numbers.tolist()]
            )
            count_done(len(numbers))
    finally:  # What was read before an interruption is kept too.
        place.store.forget()
        is_known = (sizes[:, 0] >= 0) & (versions != _NO_VERSION)
        if is_known[missing].any():
            new = {
                "names": names[is_known],
                "versions": versions[is_known],
                "sizes": sizes[is_known],
            }
            try:
                index_cache.save(path, _STAMP, _merged(new, table))
            except OSError as error:
                if_unsaved(error)
    return sizes


def _rounds(numbers: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(numbers), _IMAGES_A_ROUND):
        yield numbers[start : start + _IMAGES_A_ROUND]


def _empty_table() -> Index:
    none = np.empty(0, np.uint64)
    return {"names": none, "versions": none, "sizes": np.empty((0, 2), np.int32)}


def _recalled(table: Index, names: np.ndarray, versions: np.ndarray) -> np.ndarray:
    sizes = np.full((len(names), 2), _UNREAD, np.int32)
    if len(table["names"]):
        rows = table["names"].searchsorted(names).clip(max=len(table["names"]) - 1)
        is_current = (table["names"][rows] == names) & (table["versions"][rows] == versions)
        sizes[is_current] = table["sizes"][rows[is_current]]
    return sizes


def _merged(new: Index, old: Index) -> Index:
    """Returns a table that is sorted by name, and has the new row where both have one."""
    joined = {column: np.concatenate([new[column], old[column]]) for column in new}
    _, firsts = np.unique(joined["names"], return_index=True)
    return {column: values[firsts] for column, values in joined.items()}


def _names_and_versions(images: StoredImages) -> tuple[np.ndarray, np.ndarray]:
    """A file's name is the hash of its path, and a member's is its offset."""
    if isinstance(images, ImageMembers):
        names = images.offsets.astype(np.uint64)
        return names, np.full(len(names), _version_of(images.archive), np.uint64)
    names = np.empty(len(images.rows), np.uint64)
    versions = np.empty(len(images.rows), np.uint64)
    for numbers in _rounds(np.arange(len(names))):
        files = list(map(images.file_of_row, images.rows[numbers].tolist()))
        names[numbers] = [_hashed(file.store.index_name(file.path)) for file in files]
        versions[numbers] = _versions_of(files)
    return names, versions


def _versions_of(files: Sequence[File]) -> list[int]:
    if any(file.store.is_remote and not _has_a_listed_version(file) for file in files):
        return in_parallel(_version_of, files, threads=CONNECTIONS)
    return list(map(_version_of, files))


def _version_of(file: File) -> int:
    """A local file is asked, since tools that turn a photo may keep its size and listed time."""
    if file.store.is_remote and _has_a_listed_version(file):
        is_final = has_settled(file.modified)
        return _hashed(str((file.size, file.modified))) if is_final else _NO_VERSION
    version = file.store.version(Entry(file.path, file.size, file.modified), in_parts=False)
    return _NO_VERSION if version is None else _hashed(str(version))


def _has_a_listed_version(file: File) -> bool:
    return file.size is not None and file.modified not in (0, FIRST_SEEN)


def _hashed(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))


def _opened(images: StoredImages, number: int, fetcher: Fetcher) -> _Opened:
    if isinstance(images, ImageFiles):
        file = images.file_of_row(int(images.rows[number]))
        if not file.store.is_remote:  # Written since it was listed, it would still be a sample.
            file = file._replace(modified=0)
        return _Opened(LazyFile(Span(file), fetcher), packing=None)
    span = Span(images.archive, int(images.offsets[number]), int(images.lengths[number]))
    if images.packings is None:
        return _Opened(LazyFile(span, fetcher), packing=None)
    return _Opened(LazyFile(span, fetcher), Packing(*images.packings[number].tolist()))


def _read_sizes(images: list[_Opened]) -> list[Size]:
    """Threads take turns at Python, so they are used only if the first reads have had to wait."""
    if images[0].file.is_remote:
        return in_parallel(_read_size, images, threads=CONNECTIONS)
    started = time.perf_counter()
    worked_before = time.thread_time()
    sizes = list(map(_read_size, images[:_IMAGES_TIMED]))
    worked = time.thread_time() - worked_before
    others = images[_IMAGES_TIMED:]
    if time.perf_counter() - started > 2 * worked:
        return sizes + in_parallel(_read_size, others)
    return sizes + list(map(_read_size, others))


def _read_size(image: _Opened) -> Size:
    file, packing = image
    try:
        if packing is None:
            return upright_size(file, file.is_remote)
        packing.check_inflation(MAX_RECORD_BYTES)
        return upright_size(PartlyUnpacked(file, packing), file.is_remote)
    except BadImage:
        return NO_SIZE
    except DataError:  # It too is a bad sample, which is reported in its turn.
        return _UNREAD
