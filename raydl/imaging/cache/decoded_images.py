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


def with_cached_pixels(
    cache: Cache, images: list[LazyImage], render: Render, counts: Counter[str]
) -> list[LazyImage]:
    """Returns the images with cached pixels in place of their files, after adding those that fit.

    An image that does not fit keeps its file, so that only the region it needs is decoded.
    """
    keys = {number: key_of(image) for number, image in enumerate(images) if is_cacheable(image)}
    if not keys:
        return images
    cached = {number: cache.get(key) for number, key in keys.items()}
    missing = [number for number, pixels in cached.items() if pixels is None]
    counts.update(cache_hits=len(keys) - len(missing), cache_misses=len(missing))

    _add_those_that_fit(cache, {keys[number]: images[number] for number in missing}, render)
    for number in missing:
        cached[number] = cache.get(keys[number])

    images = list(images)
    for number, pixels in cached.items():
        if pixels is not None:
            images[number] = replace(images[number], origin=pixels)
    return images


def _add_those_that_fit(cache: Cache, images: dict[bytes, LazyImage], render: Render) -> None:
    """Decodes whole images into the cache, a few at a time, which bounds the memory."""
    pending: dict[bytes, LazyImage] = {}
    pending_bytes = 0
    for key, image in images.items():
        size = decoded_bytes(image)
        if cache.has_room(pending_bytes + size):
            pending[key] = replace(image, size=image.origin_size, recorded=(), slot=None)
            pending_bytes += size
        if pending_bytes > _BYTES_DECODED_AT_ONCE:
            _decode_and_add(cache, pending, render)
            pending = {}
            pending_bytes = 0
    _decode_and_add(cache, pending, render)


def _decode_and_add(cache: Cache, images: dict[bytes, LazyImage], render: Render) -> None:
    for key, pixels in zip(images, render(list(images.values())), strict=True):
        if not isinstance(pixels, Failure):
            cache.put(key, pixels.array)


def is_cacheable(image: LazyImage) -> bool:
    return isinstance(image.origin, Encoded) and image.origin.dtype == "uint8"


def key_of(image: LazyImage) -> bytes:
    """Hashes the file's content, so the key holds for any source and any step before `Decode`."""
    file = image.origin
    assert isinstance(file, Encoded)
    return xxhash.xxh3_128_digest(file.data, seed=randomness.key(image.origin_mode, file.shrink))


def decoded_bytes(image: LazyImage) -> int:
    return math.prod(image.origin_size) * CHANNELS[image.origin_mode]
