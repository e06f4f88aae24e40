"""Swaps the files of images for their decoded pixels from the cache, and fills it on the way."""

import math
from collections import Counter
from dataclasses import replace

import xxhash

from raydl.core import randomness
from raydl.core.failure import Failure
from raydl.imaging.cache.store import Cache
from raydl.imaging.encoded import CHANNELS, Encoded
from raydl.imaging.lazy_image import LazyImage, Render

_BYTES_DECODED_AT_ONCE = 32 << 20


def through(
    cache: Cache, images: list[LazyImage], render: Render, counts: Counter[str]
) -> list[LazyImage]:
    """An image that does not fit stays as it is, so that only its region is decoded."""
    keys = {n: key_of(p) for n, p in enumerate(images) if is_cacheable(p)}
    if not keys:
        return images
    found = {number: cache.get(key) for number, key in keys.items()}
    missing = [number for number, pixels in found.items() if pixels is None]
    counts.update(cache_hits=len(keys) - len(missing), cache_misses=len(missing))

    wholes: dict[bytes, LazyImage] = {}
    pending = 0
    for number in missing:
        image = images[number]
        size = decoded_bytes(image)
        if cache.has_room(pending + size):
            wholes[keys[number]] = replace(image, size=image.origin_size, recorded=(), slot=None)
            pending += size
        if pending > _BYTES_DECODED_AT_ONCE:
            _store(cache, wholes, render)
            wholes, pending = {}, 0
    _store(cache, wholes, render)

    found |= {number: cache.get(keys[number]) for number in missing}
    return [
        image if (pixels := found.get(number)) is None else replace(image, origin=pixels)
        for number, image in enumerate(images)
    ]


def _store(cache: Cache, wholes: dict[bytes, LazyImage], render: Render) -> None:
    for key, pixels in zip(wholes, render(list(wholes.values())), strict=True):
        if not isinstance(pixels, Failure):
            cache.put(key, pixels.array)


def is_cacheable(image: LazyImage) -> bool:
    return isinstance(image.origin, Encoded) and image.origin.dtype == "uint8"


def key_of(image: LazyImage) -> bytes:
    """By content, so that it holds for any source, and for whatever ran before `Decode`."""
    file = image.origin
    assert isinstance(file, Encoded)
    return xxhash.xxh3_128_digest(file.data, seed=randomness.key(image.origin_mode, file.shrink))


def decoded_bytes(image: LazyImage) -> int:
    return math.prod(image.origin_size) * CHANNELS[image.origin_mode]
