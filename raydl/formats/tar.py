"""WebDataset's convention: the members of a tar file that share a name are one sample."""

import io
import json
import math
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import DataError, RaydlError, describe
from raydl.formats.compression import refuse_if_compressed
from raydl.storage.listing import File, is_stray
from raydl.storage.range_file import RangeFile

_NOT_SAMPLES = ("readme", "license", "licence", "thumbs")


class Member(NamedTuple):
    key: str
    field: str
    offset: int
    size: int


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at offset {archive.offset}") from None

    def _proc_member(self, archive: Any) -> Any:
        if self.type in b"xgXLK" and self.size > 1 << 20:  # tarfile would read it whole.
            raise tarfile.ReadError(f"a header of {self.size} bytes at offset {self.offset}")
        return super()._proc_member(archive)  # type: ignore[misc]


def name_parts(name: str) -> tuple[str, str] | None:
    """A member's key and field, or `None` if it belongs to no sample."""
    path = posixpath.normpath(name)
    folder, slash, base = path.rpartition("/")
    stem, _, field = base.partition(".")
    if not field or any(is_stray(part) and part != ".." for part in path.split("/")):
        return None
    if stem.lower() in _NOT_SAMPLES or (stem.startswith("__") and stem.endswith("__")):
        return None
    return folder + slash + stem, field.lower()


def members(stored: RangeFile, file: File) -> Iterator[Member]:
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
        with tarfile.open(fileobj=stored, mode="r:", tarinfo=StrictHeader) as archive:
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


def decode(field: str, data: bytes) -> Any:
    """By the last part of the extension. Anything else stays bytes; nothing is unpickled."""
    extension = field.rpartition(".")[2]
    if extension in ("cls", "cls2"):
        return int(data.decode("utf-8-sig"))
    if extension in ("txt", "text"):
        return data.decode("utf-8-sig")
    if extension == "json":
        return json.loads(data)
    return _array(data) if extension == "npy" else data


def _array(data: bytes) -> np.ndarray:
    """`numpy.load` would allocate whatever the header claims before looking at the data."""
    file, npy = io.BytesIO(data), np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("the array holds pickled objects, which are never loaded")
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if fortran else "C").astype(dtype.newbyteorder("="))
