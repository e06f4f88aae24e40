"""Caches stored samples as they are after `Decode`, so that a hit reads no file.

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
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, is_transient
from raydl.data.base import IndexedData
from raydl.imaging.cache import decoded_images
from raydl.imaging.cache.store import Cache
from raydl.imaging.encoded import Encoded
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.materializing import lazy_images_in
from raydl.storage.context import ReadContext
from raydl.storage.stores import Version
from raydl.storage.versions import Versions
from raydl.transforms.internal.chain import Chain

_ENTRY_BYTES_ALWAYS_ALLOWED = 8192


class CachedData(IndexedData):
    """Wraps a source. Its `read` returns what the steps of `decoding` make of the samples."""

    def __init__(
        self,
        data: IndexedData,
        decoding: Chain,
        cache: Cache,
        versions: Versions,
        counts: Counter[str],
    ) -> None:
        self._data = data
        self._decoding = decoding
        self._cache = cache
        self._versions = versions
        self._counts = counts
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
        traits = self._data.traits
        # Going over all the files only to find that their disk is quick would double that work.
        stores = {span.file.store for spans in self._data.files_of(indices[:1]) for span in spans}
        may_be_slow = traits.has_domains or any(map(context.fetcher.works_ahead, stores))
        if may_be_slow:
            self._versions.start(self._data.files_of(indices))
        elif not traits.is_chunked:
            return
        is_missing = [key not in self._cache for key in self._cache_keys(indices)]
        if any(is_missing):
            self._data.prefetch(indices[is_missing], context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        cache_keys = self._cache_keys(indices)
        versions = self._versions.of(self._data.files_of(indices))
        rows = list(map(self._recall, cache_keys, versions))
        missing = [number for number, row in enumerate(rows) if row is None]
        if missing:
            stored = self._data.read(indices[missing], keys[missing], context).rows()
            record = partial(self._decoding.record, stored, [0] * len(stored), render=lambda _: [])
            recorded = context.retries.retrying(record, "what a transform needs", is_transient)
            for number, before, after in zip(missing, stored, recorded, strict=True):
                rows[number] = after
                if None not in versions[number] and not _refers_to_a_file(before):
                    self._remember(cache_keys[number], versions[number], after)
        return Columns(PerSample(rows), len(rows))

    def _cache_keys(self, indices: np.ndarray) -> list[bytes]:
        ids = self._data.sample_ids(indices).tolist()
        return [xxhash.xxh3_128_digest(self._identity, each) for each in ids]

    def _recall(self, key: bytes, versions: Sequence[Version]) -> Row | None:
        """Returns the cached sample, if its files are unchanged and all its pixels are there."""
        entry = self._cache.get(key)
        if entry is None:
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
        """Stores a sample without its pixels. Those follow when it is rendered."""
        if isinstance(sample, Failure):
            return
        images = [image for _, image in lazy_images_in(sample) if isinstance(image.origin, Encoded)]
        pixel_bytes = sum(map(decoded_images.decoded_bytes, images))
        if not pixel_bytes or not all(map(decoded_images.is_cacheable, images)):
            return
        if not self._cache.has_room(pixel_bytes):
            return

        entry = _pickled_without_pixels(versions, sample, images)
        # Larger fields, such as a mask for each object, would crowd the images out.
        if len(entry) > max(pixel_bytes // 2, _ENTRY_BYTES_ALWAYS_ALLOWED):
            return
        earlier = self._cache.get(key)
        if earlier is None or earlier.tobytes() != entry:
            as_image = np.frombuffer(entry, np.uint8).reshape(1, -1, 1)
            self._cache.put(key, as_image, replace=True)


def _pickled_without_pixels(
    versions: Sequence[Version], sample: Row, images: list[LazyImage]
) -> bytes:
    """In the pickle, each image's key in the cache stands in for its file."""
    files = [image.origin for image in images]
    for image in images:
        image.origin = decoded_images.key_of(image)  # type: ignore[assignment]
    entry = pickle.dumps((versions, sample, images), pickle.HIGHEST_PROTOCOL)
    for image, file in zip(images, files, strict=True):
        image.origin = file
    return entry


def _identity(value: object) -> bytes:
    """Hashes a value with all its options. Readers that disagree on it only share fewer entries."""
    state = xxhash.xxh3_128()
    try:
        pickle.dump(value, SimpleNamespace(write=state.update), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return uuid.uuid4().bytes
    return state.digest()


def _refers_to_a_file(sample: Row) -> bool:
    """Hugging Face's images may hold only a path. Such a file could change unseen."""
    return any(path[-1:] == ("bytes",) and leaf is None for path, leaf in tree.leaves(sample))
