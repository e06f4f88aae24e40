"""Stored samples as they are after `Decode`, so that a hit in the cache reads no file.

An entry holds a sample without its pixels, the keys of those, and the versions of its files. If a
file has another version, or an image did not fit, the sample is read as usual.
"""

import pickle
import uuid
from collections import Counter
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import xxhash

from raydl.core import tree
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, is_transient
from raydl.data.base import IndexedData
from raydl.imaging.cache import decoded_images
from raydl.imaging.cache.store import Cache
from raydl.imaging.encoded import Encoded
from raydl.imaging.materializing import lazy_images_in
from raydl.storage.context import ReadContext
from raydl.storage.stores import Version
from raydl.storage.versions import Versions
from raydl.transforms.internal.chain import Chain

_ALWAYS_SMALL = 8192


class CachedData(IndexedData):
    """`read` gives what `decoding` makes of the samples of `data`."""

    def __init__(
        self,
        data: IndexedData,
        decoding: Chain,
        cache: Cache,
        versions: Versions,
        counts: Counter[str],
    ) -> None:
        self._data, self._decoding, self._cache = data, decoding, cache
        self._versions, self._counts = versions, counts
        self._identity = _identity((data, decoding.transforms))
        self.traits = data.traits

    def inner_sources(self) -> list[IndexedData]:
        return [self._data]

    def file_of(self, index: int) -> str | None:
        return self._data.file_of(index)

    def __len__(self) -> int:
        return len(self._data)

    def fingerprint(self) -> str:
        return self._data.fingerprint()

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        # Going over all the files only to find that their disk is quick would double that work.
        stores = {span.file.store for own in self._data.files_of(indices[:1]) for span in own}
        if self._data.traits.has_domains or any(map(context.fetcher.works_ahead, stores)):
            self._versions.start(self._data.files_of(indices))
        elif not self._data.traits.is_chunked:
            return
        missing = indices[[key not in self._cache for key in self._keys(indices)]]
        if len(missing):
            self._data.prefetch(missing, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        names, versions = self._keys(indices), self._versions.of(self._data.files_of(indices))
        rows = list(map(self._recall, names, versions))
        if missing := [number for number, row in enumerate(rows) if row is None]:
            raw = self._data.read(indices[missing], keys[missing], context).rows()
            record = partial(self._decoding.record, raw, [0] * len(raw), lambda _: [])
            opened = context.retries.retrying(record, "what a transform needs", is_transient)
            for number, before, after in zip(missing, raw, opened, strict=True):
                rows[number] = after
                if None not in versions[number] and not _refers_to_a_file(before):
                    self._remember(names[number], versions[number], after)
        return Columns.of_rows(rows)  # type: ignore[arg-type]

    def _keys(self, indices: np.ndarray) -> list[bytes]:
        ids = self._data.sample_ids(indices).tolist()
        return [xxhash.xxh3_128_digest(self._identity, each) for each in ids]

    def _recall(self, key: bytes, versions: Sequence[Version]) -> Row | None:
        if (entry := self._cache.get(key)) is None:
            return None
        stored_versions, sample, images = pickle.loads(entry.data)
        if stored_versions != versions:
            return None
        for image in images:
            image.origin = self._cache.get(image.origin)
            if image.origin is None:
                return None
        self._counts["cache_hits"] += len(images)
        return sample

    def _remember(self, key: bytes, versions: Sequence[Version], sample: Row) -> None:
        """The pixels follow when the sample is rendered."""
        found = [] if isinstance(sample, Failure) else lazy_images_in(sample)
        images = [each for _, each in found if isinstance(each.origin, Encoded)]
        size = sum(map(decoded_images.decoded_bytes, images))
        if not (
            size and all(map(decoded_images.is_cacheable, images)) and self._cache.has_room(size)
        ):
            return
        files = [image.origin for image in images]
        for image in images:  # Its key stands in for its file.
            image.origin = decoded_images.key_of(image)  # type: ignore[assignment]
        entry = pickle.dumps((versions, sample, images), pickle.HIGHEST_PROTOCOL)
        for image, file in zip(images, files, strict=True):
            image.origin = file
        before = self._cache.get(key)
        is_new = before is None or before.tobytes() != entry
        # Larger fields, such as a mask for each object, would crowd the images out.
        if is_new and len(entry) <= max(size // 2, _ALWAYS_SMALL):
            self._cache.put(key, np.frombuffer(entry, np.uint8).reshape(1, -1, 1), replace=True)


def _identity(value: object) -> bytes:
    """Equal only where every option is. Readers that disagree on it just share fewer entries."""
    state = xxhash.xxh3_128()
    try:
        pickle.dump(value, SimpleNamespace(write=state.update), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return uuid.uuid4().bytes
    return state.digest()


def _refers_to_a_file(sample: Row) -> bool:
    """As Hugging Face's images may. Such a file could change unseen."""
    return any(path[-1:] == ("bytes",) and leaf is None for path, leaf in tree.leaves(sample))
