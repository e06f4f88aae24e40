"""WebDataset's convention: the members of a tar file that share a name are one sample."""

import contextlib
import itertools
import posixpath
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.strings import Strings
from raydl.data.base import as_column
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, DataError, RaydlError, describe
from raydl.formats.archive import ArchiveData
from raydl.formats.base import LazyBlock, Format, Record, in_blocks, one_by_one
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.tar.members import decode
from raydl.storage.context import ReadContext
from raydl.storage.data_files import is_hidden
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.index_cache import Index, indexes, open_for_scan
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import File, Listing
from raydl.storage.range_file import RangeFile

T = TypeVar("T")
_DOCUMENTS = ("readme", "license", "licence")
_INDEX_VERSION = 2  # Raise it when a scan finds other samples. Older indexes are then rebuilt.


class Member(NamedTuple):
    key: str
    field: str
    offset: int
    size: int


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive.

    Archives are opened with `ignore_zeros`, so that those joined by `cat` are read to the end.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        offset = archive.fileobj.tell()
        follows_end_marker = getattr(archive, "zeros_end_at", None) == offset
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":
                archive.zeros_end_at = offset + tarfile.BLOCKSIZE
                raise
            if follows_end_marker and kind in ("EmptyHeaderError", "TruncatedHeaderError"):
                return None
            raise tarfile.ReadError(f"{error} at offset {archive.offset}") from None

    def _proc_member(self, archive: object) -> Any:
        if self.type in b"xgXLK" and self.size > 1 << 20:  # tarfile would read it whole.
            raise tarfile.ReadError(f"a header of {self.size} bytes at offset {self.offset}")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarFormat(Format):
    traits = Traits(untyped_values=True, fields_may_differ=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        if any((options.columns or {}).values()):
            raise ArgumentError("The members of a tar file take no Arrow type. Give only names.")

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[LazyBlock]:
        records = self._records(self.files[number], fetcher)
        return in_blocks(records, one_by_one(self._parse, self.traits.row_noun))

    def _records(self, file: File, fetcher: Fetcher) -> Iterator[Record]:
        try:
            samples = _without_documents(_neighbours(self._members(file, fetcher), file))
            for number, (_, fields) in enumerate(samples):
                yield Record(number, sum(map(len, fields.values())), fields)
        except tarfile.TarError as error:
            raise DataError(f"{file} is cut off, damaged or no tar file: {error}.") from error

    def _members(self, file: File, fetcher: Fetcher) -> Iterator[tuple[str, str, bytes]]:
        plain = open_plain(file, fetcher)
        with tarfile.open(
            fileobj=plain, mode="r|", tarinfo=StrictHeader, ignore_zeros=True
        ) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                parts = name_parts(info.name)
                if parts and (info.islnk() or info.issym()):
                    raise DataError(
                        f"{file}: {info.name!r} is a link. Pack it with tar --dereference."
                    )
                if parts and info.isfile() and self.options.needs(parts[1]):
                    self.options.check_size(file, f"offset {info.offset}", info.size)
                    yield *parts, archive.extractfile(info).read()  # type: ignore[union-attr]

    def _parse(self, fields: dict[str, bytes]) -> Row:
        return {name: decode(name, fields[name]) for name in sorted(fields)}


class TarData(ArchiveData):
    traits = replace(ArchiveData.traits, untyped_values=True)  # Those of its JSON members are.

    def __init__(self, name: str, files: Listing, max_record_bytes: int) -> None:
        files.require_ranges()
        found = indexes(files, "tar", _scan, _is_current)
        super().__init__(name, files, [len(index["counts"]) for index in found], max_record_bytes)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([index[name] for index in found])

        self._first_member = np.concatenate([[0], np.cumsum(joined("counts"))])
        self._offsets, self._sizes = joined("offsets"), joined("sizes")
        self._keys = Strings(joined("keys"), np.concatenate([[0], np.cumsum(joined("key_sizes"))]))
        self._names: list[str] = np.unique(joined("names")).tolist()
        self._fields = np.concatenate(
            [np.searchsorted(self._names, index["names"])[index["fields"]] for index in found]
        ).astype(np.int32)

    def stored_column(self, name: str) -> np.ndarray | None:
        if name == "__key__":
            return np.fromiter(self._keys, object, len(self))
        if name not in self._names:
            return None
        members = np.flatnonzero(self._fields == self._names.index(name))
        owners = np.searchsorted(self._first_member, members, side="right") - 1
        if len(owners) < len(self):
            index = int(np.setdiff1d(np.arange(len(self)), owners)[0])
            raise self.error(index, Failure(DataError(f"{self._keys[index]} has no {name} member")))
        values = []
        with contextlib.closing(ReadContext()) as context:
            for part in np.array_split(owners, len(self) // 4096 + 1):
                spans = self._spans_at(
                    part, self._offsets[members[part]], self._sizes[members[part]]
                )
                for index, data in zip(part.tolist(), context.fetcher.read(spans), strict=True):
                    sample = self._sample(index, {members[index]: data})
                    if isinstance(sample, Failure):
                        raise self.error(index, sample)
                    values.append(sample[name])
        return as_column(values)

    def _members(self, index: int) -> range:
        return range(self._first_member[index], self._first_member[index + 1])

    def _spans(self, indices: np.ndarray, left_out: Collection[int] = ()) -> list[Span]:
        members = [
            [member for member in self._members(index) if self._fields[member] not in left_out]
            if left_out
            else self._members(index)
            for index in indices.tolist()
        ]
        owners = np.repeat(indices, list(map(len, members)))
        flat = [member for own in members for member in own]
        return self._spans_at(owners, self._offsets[flat], self._sizes[flat])

    def _lazy(self, context: ReadContext) -> list[int]:
        return [self._names.index(name) for name in context.lazy_fields if name in self._names]

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self.files.store):
            context.fetcher.start(self._spans(indices, self._lazy(context)))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        lazy = self._lazy(context)
        data = iter(context.fetcher.read(self._spans(indices, lazy)))

        def stored(index: int, member: int) -> bytes | LazyFile:
            if not lazy or self._fields[member] not in lazy:
                return next(data)
            place = int(self._offsets[member]), int(self._sizes[member])
            return LazyFile(Span(self.files[self._file_numbers(index)], *place), context.fetcher)

        return Columns.of_rows(
            [
                self._sample(
                    index, {member: stored(index, member) for member in self._members(index)}
                )
                for index in indices.tolist()
            ]
        )

    def _sample(
        self, index: int, data: Mapping[int, bytes | LazyFile]
    ) -> dict[str, object] | Failure:
        sample: dict[str, object] = {}
        for member, stored in data.items():
            field = self._names[self._fields[member]]
            if isinstance(stored, LazyFile):
                sample[field] = stored
                continue
            if failure := self._oversized(self._offsets[member], self._sizes[member]):
                return failure
            try:
                sample[field] = decode(field, stored)
            except Exception as error:
                where = f"{self._keys[index]}.{field} at offset {self._offsets[member]}"
                return Failure(DataError(f"{where}: {describe(error)}"))
        return sample

    def file_of(self, index: int) -> str:
        return f"{super().file_of(index)}:{self._keys[index]}"


def _scan(file: File, fetcher: Fetcher) -> Index:
    """A sample's members need not be neighbours, since `tar` packs a folder in any order."""
    samples: list[dict[str, Member]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member in _members(open_for_scan(file, fetcher), file):
        if member.key not in latest or member.field in latest[member.key]:
            latest[member.key] = {}
            samples.append(latest[member.key])
        latest[member.key][member.field] = member
    named = ((next(iter(sample.values())).key, sample) for sample in samples)
    samples = [sample for _, sample in _without_documents(named)]
    members = [member for sample in samples for member in sorted(sample.values())]
    names, fields = np.unique(np.array([m.field for m in members], str), return_inverse=True)
    keys = Strings.of(next(iter(sample.values())).key for sample in samples)
    return {
        "counts": np.array([len(sample) for sample in samples], np.int64),
        "offsets": np.array([member.offset for member in members], np.int64),
        "sizes": np.array([member.size for member in members], np.int64),
        "names": names,
        "fields": fields,
        "keys": keys.data,
        "key_sizes": np.diff(keys.offsets),
        "version": np.array(_INDEX_VERSION),
    }


def _is_current(index: Index) -> bool:
    return "version" in index and int(index["version"]) == _INDEX_VERSION


def _neighbours(
    members: Iterable[tuple[str, str, bytes]], file: File
) -> Iterator[tuple[str, dict[str, bytes]]]:
    """A stream cannot go back for a member, so those of one sample must lie together."""
    earlier: dict[int, str] = {}  # The fields of each key's latest sample, in little memory.
    for key, run in itertools.groupby(members, lambda member: member[0]):
        fields: dict[str, bytes] = {}
        for _, field, data in run:
            before = None if fields else earlier.get(hash(key))
            if before is not None and field not in before.split("/"):
                raise DataError(
                    f"{file}: {key}.{field} lies apart from the other members of its sample, so a "
                    "stream cannot join them. Use sources.WebDataset, or tar --sort=name."
                )
            if field in fields:  # The key is used again.
                yield key, fields
                fields = {}
            fields[field] = data
        earlier[hash(key)] = sys.intern("/".join(fields))
        yield key, fields


def _without_documents(
    samples: Iterable[tuple[str, dict[str, T]]],
) -> Iterator[tuple[str, dict[str, T]]]:
    """`README.txt` is no sample. `license.txt` is, with other members or among other texts."""
    waiting: list[tuple[str, dict[str, T]]] = []
    usual: set[str] = set()
    for key, fields in samples:
        name = posixpath.basename(key)
        if name.lower() not in _DOCUMENTS or not fields.keys() <= {
            "txt",
            "md",
            "rst",
            "html",
            "pdf",
        }:
            usual = set(fields)
            yield from (each for each in waiting if each[1].keys() == usual)
            waiting.clear()
            yield key, fields
        elif name.islower():
            waiting.append((key, fields))
    yield from (each for each in waiting if each[1].keys() == usual)


def name_parts(name: str) -> tuple[str, str] | None:
    """A member's key and field, or `None` if it belongs to no sample."""
    path = posixpath.normpath(name)
    folder, slash, base = path.rpartition("/")
    stem, _, field = base.partition(".")
    if not field or any(is_hidden(part) and part != ".." for part in path.split("/")):
        return None
    if base.lower() == "thumbs.db" or (stem.startswith("__") and stem.endswith("__")):
        return None
    return folder + slash + stem, field.lower()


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
