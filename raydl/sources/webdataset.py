import contextlib
from typing import Any

import numpy as np

from raydl.core.failure import Failure
from raydl.core.strings import Strings
from raydl.core.tree import Tree
from raydl.errors import DataError, describe
from raydl.formats import tar
from raydl.formats.archive import MAX_RECORD_BYTES, Archive
from raydl.sources.base import as_column
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.index_cache import Index, indexes
from raydl.storage.listing import File, list_files
from raydl.storage.range_file import RangeFile


class WebDataset(Archive):
    """Uncompressed tar shards. Members that share a name are a sample, with extensions as fields.

    `cls`, `txt`, `json` and `npy` members are decoded; all others stay bytes.
    `column("__key__")` gives the samples' names.

    Example:
        shards = sources.WebDataset("train-{000..003}.tar")
        raydl.Loader(shards, global_batch_size=256, transform=[T.Decode("jpg")])
    """

    def __init__(
        self, paths: Any, *, filesystem: Any = None, max_record_bytes: int = MAX_RECORD_BYTES
    ) -> None:
        files, _ = list_files(paths, filesystem, r"\.tar|\.tgz$")
        found = indexes(files, "tar", _scan)
        super().__init__(files, [len(index["counts"]) for index in found], max_record_bytes)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([index[name] for index in found])

        self._first_member = np.concatenate([[0], np.cumsum(joined("counts"))])
        self._offsets, self._sizes = joined("offsets"), joined("sizes")
        self._keys = Strings(joined("keys"), np.concatenate([[0], np.cumsum(joined("key_sizes"))]))
        self._names: list[str] = np.unique(joined("names")).tolist()
        self._fields = np.concatenate(
            [np.searchsorted(self._names, index["names"])[index["fields"]] for index in found]
        ).astype(np.int32)

    def column(self, name: str) -> np.ndarray:
        if name == "__key__":
            return np.fromiter(self._keys, object, len(self))
        if name not in self._names:
            return super().column(name)
        members = np.flatnonzero(self._fields == self._names.index(name))
        owners = np.searchsorted(self._first_member, members, side="right") - 1
        if len(owners) < len(self):
            index = int(np.setdiff1d(np.arange(len(self)), owners)[0])
            raise self._error(
                index, Failure(DataError(f"{self._keys[index]} has no {name} member"))
            )
        values = []
        with contextlib.closing(ReadContext()) as context:
            for part in np.array_split(owners, len(self) // 4096 + 1):
                spans = self._spans_at(
                    part, self._offsets[members[part]], self._sizes[members[part]]
                )
                for index, data in zip(part.tolist(), context.fetcher.read(spans), strict=True):
                    sample = self._sample(index, {members[index]: data})
                    if isinstance(sample, Failure):
                        raise self._error(index, sample)
                    values.append(sample[name])
        return as_column(values)

    def _members(self, index: int) -> range:
        return range(self._first_member[index], self._first_member[index + 1])

    def _spans(self, indices: np.ndarray) -> list[Span]:
        members = [self._members(index) for index in indices.tolist()]
        owners = np.repeat(indices, list(map(len, members)))
        flat = [member for own in members for member in own]
        return self._spans_at(owners, self._offsets[flat], self._sizes[flat])

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> list[Tree]:
        data = iter(context.fetcher.read(self._spans(indices)))
        return [
            self._sample(index, {member: next(data) for member in self._members(index)})
            for index in indices.tolist()
        ]

    def _sample(self, index: int, data: dict[int, bytes]) -> Tree | Failure:
        sample = {}
        for member, stored in data.items():
            if failure := self._oversized(self._offsets[member], self._sizes[member]):
                return failure
            field = self._names[self._fields[member]]
            try:
                sample[field] = tar.decode(field, stored)
            except Exception as error:
                where = f"{self._keys[index]}.{field} at offset {self._offsets[member]}"
                return Failure(DataError(f"{where}: {describe(error)}"))
        return sample

    def _file(self, index: int) -> str:
        return f"{super()._file(index)}:{self._keys[index]}"


def _scan(stored: RangeFile, file: File) -> Index:
    """A sample's members need not be neighbours, since `tar` packs a folder in any order."""
    samples: list[dict[str, tar.Member]] = []
    latest: dict[str, dict[str, tar.Member]] = {}
    for member in tar.members(stored, file):
        if member.key not in latest or member.field in latest[member.key]:
            latest[member.key] = {}
            samples.append(latest[member.key])
        latest[member.key][member.field] = member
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
    }
