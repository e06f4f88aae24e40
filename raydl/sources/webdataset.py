"""`WebDataset` reads the samples of tar or zip files by index, at the offsets of their members."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from raydl.core.columns import Columns
from raydl.core.failure import Failure
from raydl.core.labels import group
from raydl.core.strings import Strings
from raydl.data.archive import ArchiveData
from raydl.data.base import as_column
from raydl.data.stored_images import ImageMembers, StoredImages, chosen_field, is_image_name
from raydl.errors import DataError, describe
from raydl.formats.options import MAX_RECORD_BYTES
from raydl.formats.tar.index import is_current, scan
from raydl.formats.tar.members import decode
from raydl.formats.zip.members import Packing, is_zip, unpack
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.index_cache import Index, indexes
from raydl.storage.lazy_file import LazyFile
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.names import extension_of, format_of
from raydl.storage.splits import SplitArgument

_MEMBERS_AT_ONCE = 4096
_NOT_ZIPPED = -1


class WebDataset(BuiltInSource):
    """Uncompressed tar shards, or zip archives. Members that share a name are a sample.

    Their extensions are the fields. `cls`, `txt`, `json` and `npy` members are decoded; all others
    stay bytes. `column("__key__")` gives the samples' names. If the files hold several splits,
    `split` chooses: a name such as "train", a list of names, or "all".

    Example:
        shards = sources.WebDataset("train-{000..003}.tar")
        raydl.Loader(shards, global_batch_size=256, transform=[T.Decode("jpg")])
    """

    @reads()
    def __init__(
        self,
        paths: Paths,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        files = list_files(paths, filesystem, _is_tar, split)
        # Beside tar files, a zip file is most likely the download that they came in.
        has_zips = any(extension_of(path) == ".zip" for path in files.paths)
        if has_zips and "tar" not in map(format_of, files.paths):
            files = list_files(paths, filesystem, is_zip, split)
        super().__init__(TarData(type(self).__name__, files, max_record_bytes))


def _is_tar(file: File) -> bool:
    return format_of(file.path) == "tar"


class TarData(ArchiveData):
    """The members of all samples are numbered in order, and arrays say what and where each is."""

    traits = replace(ArchiveData.traits, untyped_values=True)  # Those of its JSON members are.

    def __init__(self, name: str, files: Listing, max_record_bytes: int) -> None:
        files.require_ranges()
        found = indexes(files, "tar", scan, is_current)
        super().__init__(name, files, [len(index["counts"]) for index in found], max_record_bytes)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([index[name] for index in found])

        self._first_member = np.concatenate([[0], np.cumsum(joined("counts"))])
        self._offsets = joined("offsets")
        self._sizes = joined("sizes")
        self._keys = Strings(joined("keys"), np.concatenate([[0], np.cumsum(joined("key_sizes"))]))
        self._names: list[str] = np.unique(joined("names")).tolist()
        # Each file has numbered the fields in its own way.
        fields = [np.searchsorted(self._names, index["names"])[index["fields"]] for index in found]
        self._fields = np.concatenate(fields).astype(np.int32)
        self._packings = None
        if any("packings" in index for index in found):
            self._packings = np.concatenate(list(map(_packings, found)))

    def file_of(self, index: int) -> str:
        return f"{super().file_of(index)}:{self._keys[index]}"

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self.files.store):
            context.fetcher.start(self._spans(indices, left_out=self._lazy_fields(context)))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        lazy = self._lazy_fields(context)
        fetched = iter(context.fetcher.read(self._spans(indices, left_out=lazy)))
        rows = []
        for index in indices.tolist():
            members: dict[int, bytes | LazyFile] = {}
            for member in self._members(index):
                if lazy and self._fields[member] in lazy:
                    members[member] = self._unread(index, member, context)
                else:
                    members[member] = next(fetched)
            rows.append(self._sample(index, members))
        return Columns.of_rows(rows)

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
            for indices in np.array_split(owners, len(self) // _MEMBERS_AT_ONCE + 1):
                own = members[indices]
                spans = self._spans_at(indices, self._offsets[own], self._sizes[own])
                for index, data in zip(indices.tolist(), context.fetcher.read(spans), strict=True):
                    sample = self._sample(index, {members[index]: data})
                    if isinstance(sample, Failure):
                        raise self.error(index, sample)
                    values.append(sample[name])
        return as_column(values)

    def stored_images(
        self, indices: np.ndarray, field: str | None
    ) -> Iterator[StoredImages] | None:
        if field is None:
            fields = sorted(filter(_is_image_field, self._names), key=_rank_as_main_image)
        else:
            fields = [field] if chosen_field(field, self._names, of_images=[]) else []
        return self._images_by_file(indices, fields) if fields else None

    def _images_by_file(self, indices: np.ndarray, fields: list[str]) -> Iterator[StoredImages]:
        """Takes the first of these fields that a sample has: some may be JPEG, and some PNG."""
        member_of_sample = np.full(len(self), -1)
        for field in reversed(fields):
            members = np.flatnonzero(self._fields == self._names.index(field))
            owners = np.searchsorted(self._first_member, members, side="right") - 1
            member_of_sample[owners] = members
        rows_with_one = np.flatnonzero(member_of_sample[indices] >= 0)
        if not len(rows_with_one):
            return
        by_file = group("files", self._file_numbers(indices[rows_with_one]))
        each_files_rows = np.split(rows_with_one[by_file.members], by_file.starts[1:])
        for number, rows in zip(by_file.names.tolist(), each_files_rows, strict=True):
            members = member_of_sample[indices[rows]]
            images = ImageMembers(
                self.files[number], rows, self._offsets[members], self._sizes[members]
            )
            if self._packings is not None and self._packing(members[0]):
                images = images._replace(packings=self._packings[members])
            yield images

    def _members(self, index: int) -> range:
        return range(self._first_member[index], self._first_member[index + 1])

    def _lazy_fields(self, context: ReadContext) -> list[int]:
        if self._packings is not None:  # Only the whole of a zip member can be checked.
            return []
        return [self._names.index(name) for name in context.lazy_fields if name in self._names]

    def _spans(self, indices: np.ndarray, left_out: Collection[int] = ()) -> list[Span]:
        by_sample = [self._members(index) for index in indices.tolist()]
        owners = np.repeat(indices, list(map(len, by_sample)))
        members = np.array([member for own in by_sample for member in own], np.int64)
        if left_out:
            is_wanted = ~np.isin(self._fields[members], list(left_out))
            owners = owners[is_wanted]
            members = members[is_wanted]
        return self._spans_at(owners, self._offsets[members], self._sizes[members])

    def _packing(self, member: int) -> Packing | None:
        if self._packings is None or self._packings[member, 0] == _NOT_ZIPPED:
            return None
        return Packing(*self._packings[member].tolist())

    def _unread(self, index: int, member: int, context: ReadContext) -> LazyFile:
        file = self.files[self._file_numbers(index)]
        span = Span(file, int(self._offsets[member]), int(self._sizes[member]))
        return LazyFile(span, context.fetcher)

    def _sample(
        self, index: int, members: Mapping[int, bytes | LazyFile]
    ) -> dict[str, object] | Failure:
        sample: dict[str, object] = {}
        for member, stored in members.items():
            field = self._names[self._fields[member]]
            if isinstance(stored, LazyFile):
                sample[field] = stored
                continue
            packing = self._packing(member)
            size = max(self._sizes[member], packing.size) if packing else self._sizes[member]
            if failure := self._oversized(self._offsets[member], size):
                return failure
            try:
                sample[field] = decode(field, unpack(stored, packing) if packing else stored)
            except Exception as error:
                where = f"{self._keys[index]}.{field} at offset {self._offsets[member]}"
                return Failure(DataError(f"{where}: {describe(error)}"))
        return sample


def _is_image_field(field: str) -> bool:
    return field == "image" or is_image_name(f".{field}")


def _rank_as_main_image(field: str) -> tuple[bool, bool, bool]:
    """First comes "image.png", then "jpg", then "png", and last such as "mask.png"."""
    return field.partition(".")[0] != "image", "." in field, not field.endswith(("jpg", "jpeg"))


def _packings(index: Index) -> np.ndarray:
    if "packings" in index:
        return index["packings"]
    return np.full((len(index["sizes"]), len(Packing._fields)), _NOT_ZIPPED)
