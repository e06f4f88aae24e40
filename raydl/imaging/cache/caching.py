"""Swaps the files of pictures for their decoded pixels from the cache, and fills it on the way."""

import math
from collections import Counter
from dataclasses import replace

import xxhash

from raydl.core import randomness
from raydl.core.failure import Failure
from raydl.imaging.cache.store import Cache
from raydl.imaging.encoded import CHANNELS, Encoded
from raydl.imaging.picture import Picture, Render

_BYTES_DECODED_AT_ONCE = 32 << 20


def through(
    cache: Cache, pictures: list[Picture], render: Render, counts: Counter[str]
) -> list[Picture]:
    """A picture that does not fit stays as it is, so that only its region is decoded."""
    keys = {n: key_of(p) for n, p in enumerate(pictures) if is_cacheable(p)}
    if not keys:
        return pictures
    found = {number: cache.get(key) for number, key in keys.items()}
    missing = [number for number, pixels in found.items() if pixels is None]
    counts.update(cache_hits=len(keys) - len(missing), cache_misses=len(missing))

    wholes: dict[bytes, Picture] = {}
    pending = 0
    for number in missing:
        picture = pictures[number]
        size = decoded_bytes(picture)
        if cache.has_room(pending + size):
            wholes[keys[number]] = replace(
                picture, size=picture.origin_size, recorded=(), slot=None
            )
            pending += size
        if pending > _BYTES_DECODED_AT_ONCE:
            _store(cache, wholes, render)
            wholes, pending = {}, 0
    _store(cache, wholes, render)

    found |= {number: cache.get(keys[number]) for number in missing}
    return [
        picture if (pixels := found.get(number)) is None else replace(picture, origin=pixels)
        for number, picture in enumerate(pictures)
    ]


def _store(cache: Cache, wholes: dict[bytes, Picture], render: Render) -> None:
    for key, pixels in zip(wholes, render(list(wholes.values())), strict=True):
        if not isinstance(pixels, Failure):
            cache.put(key, pixels.array)


def is_cacheable(picture: Picture) -> bool:
    return isinstance(picture.origin, Encoded) and picture.origin.dtype == "uint8"


def key_of(picture: Picture) -> bytes:
    """By content, so that it holds for any source, and for whatever ran before `Decode`."""
    file = picture.origin
    assert isinstance(file, Encoded)
    return xxhash.xxh3_128_digest(file.data, seed=randomness.key(picture.origin_mode, file.shrink))


def decoded_bytes(picture: Picture) -> int:
    return math.prod(picture.origin_size) * CHANNELS[picture.origin_mode]
