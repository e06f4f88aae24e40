"""Finds where the members of a zip archive lie, and unpacks one from its range of bytes."""

import bisect
import contextlib
import stat
import struct
import zipfile
import zlib
from typing import NamedTuple

from raydl.errors import DataError, RaydlError, StorageError, describe
from raydl.storage.fetcher import Fetcher
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import File
from raydl.storage.names import extension_of
from raydl.storage.range_file import RangeFile

SIGNATURE = b"PK\3\4"
_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of the name and the extra field.
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_USUAL_HEADER = 512
_ENCRYPTED = 0x1
_NAME_IS_UTF8 = 0x800


class Packing(NamedTuple):
    """How a member is stored. Indexes hold these numbers in this order."""

    method: int
    packed_size: int
    size: int
    checksum: int

    def check_inflation(self, most: int) -> None:
        if self.size > max(most, 2 * self.packed_size):
            raise DataError(f"the zip member would inflate to {self.size:,} bytes")


class Member(NamedTuple):
    name: str  # That of a folder ends with a slash.
    offset: int
    length: int  # With its header, whose length only the header itself states.
    packing: Packing


def is_zip(file: File) -> bool:
    return extension_of(file.path) == ".zip"


def members_of(file: File, fetcher: Fetcher) -> list[Member]:
    """Reads only the directory at the archive's end."""
    try:
        with zipfile.ZipFile(RangeFile(file, fetcher)) as archive:
            infos = archive.infolist()
            directory_start = archive.start_dir
    except (RaydlError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error.__context__, StorageError):  # zipfile takes it for a bad archive.
            raise error.__context__ from None
        raise DataError(
            f"{file} is cut off, damaged or no zip file ({describe(error)})."
        ) from error

    starts = sorted({directory_start, *(info.header_offset for info in infos)})
    members = []
    for info in infos:
        name = _name(info)
        if problem := _problem(info, directory_start):
            raise DataError(f"{file}: {name!r} {problem}.")
        room = starts[bisect.bisect_right(starts, info.header_offset)] - info.header_offset
        length = min(room, _LONGEST_HEADER + info.compress_size)
        packing = Packing(info.compress_type, info.compress_size, info.file_size, info.CRC)
        members.append(Member(name, info.header_offset, length, packing))
    return members


def unpack(stored: bytes, packing: Packing) -> bytes:
    """Returns a member's content. It never inflates more than the directory has stated."""
    start = _start_of_content(stored)
    content = stored[start : start + packing.packed_size]
    if packing.method == zipfile.ZIP_DEFLATED:
        try:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, packing.size + 1)
        except zlib.error as error:
            raise DataError(f"the zip member is damaged ({error})") from None
    if len(content) != packing.size or zlib.crc32(content) != packing.checksum:
        raise DataError("the zip member is damaged: its checksum or size is wrong")
    return content


class PartlyUnpacked:
    """A member's content. Slicing it reads no more than that takes, so it checks no checksum."""

    def __init__(self, stored: LazyFile, packing: Packing) -> None:
        self._stored = stored
        self._packing = packing
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._start = 0  # Of the content, once the header has been read.
        self._read = 0
        self._content = b""  # As far as it is known from its start.

    def __len__(self) -> int:
        return self._packing.size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        is_deflated = self._packing.method == zipfile.ZIP_DEFLATED
        if self._start and not is_deflated:
            return self._stored[self._start + start : self._start + stop]
        while len(self._content) < stop:
            lacking = stop - len(self._content)
            packed = self._inflater.unconsumed_tail or self._read_on(lacking)
            try:
                more = self._inflater.decompress(packed, lacking) if is_deflated else packed
            except zlib.error as error:
                raise DataError(f"the zip member is damaged ({error})") from None
            if not (more or self._read < len(self._stored)) or (self._inflater.eof and not more):
                raise DataError("the zip member is damaged: it ends too soon")
            self._content += more
        return self._content[start:stop]

    def _read_on(self, count: int) -> bytes:
        data = self._stored[self._read : self._read + count + _USUAL_HEADER]
        position = self._read
        self._read += len(data)
        self._start = self._start or _start_of_content(data)
        return data[max(self._start - position, 0) :]


def _start_of_content(stored: bytes) -> int:
    if len(stored) < _HEADER.size or not stored.startswith(SIGNATURE):
        raise DataError("the zip member's header is damaged")
    _, name_length, extra_length = _HEADER.unpack_from(stored)
    return int(_HEADER.size + name_length + extra_length)


def _problem(info: zipfile.ZipInfo, directory_start: int) -> str | None:
    if info.flag_bits & _ENCRYPTED:
        return "is encrypted. Pack it without a password"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = zipfile.compressor_names.get(info.compress_type, info.compress_type)  # type: ignore[attr-defined]
        return f"is compressed with the method {method}. Pack it stored or deflated"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link. Pack the file that it points at"
    if info.volume or not 0 <= info.header_offset < directory_start - info.compress_size:
        return "lies outside the file, which is damaged or one part of a split archive"
    return None


def _name(info: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 without saying so, and some of Windows write backslashes."""
    name = info.filename
    if not info.flag_bits & _NAME_IS_UTF8:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
