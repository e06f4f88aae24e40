"""Keeps the decoded frames of videos in the image cache.

A clip asks for its frames before it fetches any packet, and so long before it is rendered. The
reader therefore offers its cache to all that make clips in its thread.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import xxhash

from raydl.imaging.cache.store import Cache
from raydl.media import Content

_IN_USE: ContextVar[FrameCache | None] = ContextVar("raydl_frame_cache", default=None)


class FrameCache:
    """One reader's way to the frames in a cache, if it has one. Its threads may share it."""

    def __init__(self, cache: Cache | None) -> None:
        self.cache = cache
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()

    @staticmethod
    def current() -> FrameCache:
        """Returns that of the reader at work in this thread, or else one that keeps nothing."""
        return _IN_USE.get() or FrameCache(None)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def of(self, content: Content, max_pixels: int) -> CachedFrames | None:
        """Returns a video's part of the cache, unless a change of its file could go unnoticed."""
        if self.cache is None:
            return None
        if isinstance(content, bytes):
            identity: object = xxhash.xxh3_128_digest(content)
        else:
            identity = content.identity()
        if identity is None:
            return None
        # A frame beyond the limit is an error, which another loader's entry must not hide.
        name = ascii(("frames", identity, max_pixels))
        return CachedFrames(xxhash.xxh3_128_digest(name.encode()), self)

    def count(self, hits: int, misses: int) -> None:
        with self._counting:
            self._counts["cache_hits"] += hits
            self._counts["cache_misses"] += misses

    def take_counts(self) -> Counter[str]:
        with self._counting:
            counts = self._counts
            self._counts = Counter()
        return counts

    def close(self) -> None:
        self.cache = None


@dataclass(frozen=True)
class CachedFrames:
    """The frames of one version of one video, by their numbers. They are RGB, and as stored.

    It reaches the cache through its owner, so a clip that outlives its reader holds no memory.
    """

    video_key: bytes
    owner: FrameCache

    def __contains__(self, number: int) -> bool:
        cache = self.owner.cache
        return cache is not None and self._key(number) in cache

    def find(self, numbers: Collection[int]) -> dict[int, np.ndarray]:
        cache = self.owner.cache
        if cache is None:
            return {}
        found = {}
        for number in numbers:
            pixels = cache.get(self._key(number))
            if pixels is not None:
                found[number] = pixels
        self.owner.count(hits=len(found), misses=len(numbers) - len(found))
        return found

    def add(self, number: int, pixels: np.ndarray) -> None:
        cache = self.owner.cache
        if cache is not None and cache.has_room(pixels.nbytes):  # A full one then costs no lock.
            cache.put(self._key(number), pixels)

    def _key(self, number: int) -> bytes:
        return xxhash.xxh3_128_digest(self.video_key, seed=number)
