"""Finds the samples of a tar or zip file and where their members lie, from the headers alone."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydl.core.strings import Strings
from raydl.errors import DataError, RaydlError, describe
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.tar.headers import StrictHeader
from raydl.formats.tar.names import name_parts, without_documents
from raydl.formats.zip.members import SIGNATURE, Packing, is_zip, members_of
from raydl.storage.fetcher import Fetcher
from raydl.storage.index_cache import Index, open_for_scan
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_VERSION = 2  # Raise it when a scan finds other samples. Older indexes are then rebuilt.


class Member(NamedTuple):
    key: str
    field: str
    offset: int
    size: int
    packing: Packing | None = None  # In a zip file, where `size` includes the member's header.


def scan(file: File, fetcher: Fetcher) -> Index:
    """A sample's members need not be neighbours, since `tar` packs a folder in any order."""
    found: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}  # A key may be used again, for another sample.
    stored = open_for_scan(file, fetcher)
    is_zipped = is_zip(file) or _begins_as_zip(stored)
    for member in _zip_members(file, fetcher) if is_zipped else _members(stored, file):
        if member.key not in latest or member.field in latest[member.key]:
            latest[member.key] = {}
            found.append((member.key, latest[member.key]))
        latest[member.key][member.field] = member
    samples = list(without_documents(found))

    members = [member for _, own in samples for member in sorted(own.values())]
    field_of_member = np.array([member.field for member in members], str)
    names, fields = np.unique(field_of_member, return_inverse=True)
    keys = Strings.of(key for key, _ in samples)
    index = {
        "counts": np.array([len(own) for _, own in samples], np.int64),
        "offsets": np.array([member.offset for member in members], np.int64),
        "sizes": np.array([member.size for member in members], np.int64),
        "names": names,
        "fields": fields,
        "keys": keys.data,
        "key_sizes": np.diff(keys.offsets),
        "version": np.array(_VERSION),
    }
    if is_zipped:
        packings = np.array([member.packing for member in members], np.int64)
        index["packings"] = packings.reshape(-1, len(Packing._fields))
    return index


def is_current(index: Index) -> bool:
    return "version" in index and int(index["version"]) == _VERSION


def _begins_as_zip(stored: RangeFile) -> bool:
    start = stored.read(len(SIGNATURE))
    stored.seek(0)
    return start == SIGNATURE


def _zip_members(file: File, fetcher: Fetcher) -> Iterator[Member]:
    for name, offset, length, packing in members_of(file, fetcher):
        if not name.endswith("/") and (parts := name_parts(name)):
            yield Member(*parts, offset, length, packing)


def _members(stored: RangeFile, file: File) -> Iterator[Member]:
    """Reads only headers. A link stands for the member that it points at."""
    assert file.size is not None
    places: dict[str, tuple[int, int]] = {}
    links = []
    for info in _headers(stored, file):
        if info.issparse() or not 0 <= info.size <= file.size - info.offset_data:
            problem = "is sparse" if info.issparse() else f"claims {info.size} bytes"
            raise DataError(
                f"{file} is cut off or damaged: {info.name!r} at offset {info.offset} {problem}, "
                f"and the file ends at {file.size}."
            )
        parts = name_parts(info.name)
        if info.isfile():
            places[posixpath.normpath(info.name)] = (info.offset_data, info.size)
            if parts:
                yield Member(*parts, info.offset_data, info.size)
        elif parts and (info.islnk() or info.issym()):
            links.append((parts, info))
    for parts, info in links:
        start = posixpath.dirname(info.name) if info.issym() else ""
        target = posixpath.normpath(posixpath.join(start, info.linkname))
        if target not in places:
            raise DataError(
                f"{file}: {info.name!r} at offset {info.offset} is a link to {info.linkname!r}, "
                "which is no file in the archive. Pack it with tar --dereference."
            )
        yield Member(*parts, *places[target])


def _headers(stored: RangeFile, file: File) -> Iterator[tarfile.TarInfo]:
    offset = 0
    try:
        with tarfile.open(
            fileobj=stored, mode="r:", tarinfo=StrictHeader, ignore_zeros=True
        ) as archive:
            while info := archive.next():
                yield info
                if archive.offset <= offset:
                    raise ValueError("a header points backwards")
                offset = archive.offset
    except (RaydlError, MemoryError):
        raise
    except Exception as error:
        if not offset:
            stored.seek(0)
            refuse_if_compressed(file, stored.read(8))
        raise DataError(
            f"{file} is cut off, damaged or no tar file at offset {offset} ({describe(error)})."
        ) from error
