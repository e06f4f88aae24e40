"""Reads a tar file from start to end. The members that share a name are one sample."""

import itertools
import sys
import tarfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raydl.core.columns import Row
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, DataError
from raydl.formats.base import Format, LazyBlock, Record, in_blocks, one_by_one
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.tar.headers import StrictHeader
from raydl.formats.tar.members import decode
from raydl.formats.tar.names import name_parts, without_documents
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing


class _Member(NamedTuple):
    key: str
    field: str
    data: bytes


class TarFormat(Format):
    traits = Traits(untyped_values=True, fields_may_differ=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        if any((options.columns or {}).values()):
            raise ArgumentError("The members of a tar file take no Arrow type. Give only names.")

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        records = self._records(self.files[number], fetcher)
        blocks = in_blocks(records, one_by_one(self._parse, self.traits.row_noun), self.thinning)
        return itertools.islice(blocks, start, None)

    def _records(self, file: File, fetcher: Fetcher) -> Iterator[Record]:
        try:
            samples = without_documents(_neighbours(self._members(file, fetcher), file))
            for number, (_, fields) in enumerate(samples):
                yield Record(number, sum(map(len, fields.values())), fields)
        except tarfile.TarError as error:
            raise DataError(f"{file} is cut off, damaged or no tar file: {error}.") from error

    def _members(self, file: File, fetcher: Fetcher) -> Iterator[_Member]:
        plain = open_plain(file, fetcher, self.thinning)
        with tarfile.open(
            fileobj=plain, mode="r|", tarinfo=StrictHeader, ignore_zeros=True
        ) as archive:
            while info := archive.next():
                # tarfile would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                parts = name_parts(info.name)
                if parts and (info.islnk() or info.issym()):
                    raise DataError(
                        f"{file}: {info.name!r} is a link. Pack it with tar --dereference."
                    )
                if parts and info.isfile() and self.options.needs(parts.field):
                    self.options.check_size(file, f"offset {info.offset}", info.size)
                    data = archive.extractfile(info).read()  # type: ignore[union-attr]
                    yield _Member(parts.key, parts.field, data)

    def _parse(self, fields: dict[str, bytes]) -> Row:
        return {name: decode(name, fields[name]) for name in sorted(fields)}


def _neighbours(members: Iterable[_Member], file: File) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Yields each sample's key and members. A stream cannot go back, so those must be adjacent."""
    earlier: dict[int, str] = {}  # The fields of each key's latest sample, in little memory.
    for key, run in itertools.groupby(members, lambda member: member.key):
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
