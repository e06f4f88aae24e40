"""Chooses the fields whose files a source leaves unread, so that only parts of them are read."""

from collections.abc import Callable, Sequence

import numpy as np

from raydl.core import schema, tree
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.imaging.lazy_image import Pixels
from raydl.storage import listing
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.lazy_file import LazyFile
from raydl.storage.stores import LOCAL
from raydl.transforms.base import BuiltInTransform, step_of
from raydl.transforms.decode import Decode
from raydl.transforms.decode_audio import DecodeAudio
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.internal.chain import Chain
from raydl.transforms.map import Map
from raydl.transforms.rename import Rename


def lazy_fields(
    chain: Chain, fields: Schema, example: Callable[[], Sample | None]
) -> frozenset[str]:
    """Returns the fields of bytes that reach a decoder of parts without being needed whole."""
    if not isinstance(fields, dict):
        return frozenset()
    lazy = set()
    for name, kind in fields.items():
        if kind != schema.BYTES:
            continue
        before = _steps_before(chain, name, _field_read_in_part)
        if before is not None and _passes_on(before, name, example):
            lazy.add(name)
    return frozenset(lazy)


def lazy_clips(chain: Chain, names: Sequence[str]) -> frozenset[str]:
    """Returns those of a source's clips that reach an image step before anything needs arrays."""
    lazy = set()
    for name in names:
        before = _steps_before(chain, name, lambda transform: step_of(transform).fields)
        if before is not None and not any(isinstance(s, Map | Decode) for s in before.everything):
            lazy.add(name)
    return frozenset(lazy)


def _steps_before(
    chain: Chain, name: str, field_of: Callable[[BuiltInTransform], Fields | None]
) -> Chain | None:
    """Returns the steps before the first whose `field_of` names the field, if there is one."""
    aliases = {name}
    for place, outer in enumerate(chain.transforms):
        for transform in (outer, *step_of(outer).inner):
            if isinstance(transform, Rename):
                aliases |= {new for old in aliases for new in transform.names.get(old, ())}
            field = field_of(transform)
            if field is not None and any(field.matching((alias,)) for alias in aliases):
                return chain.head(place)
    return None


def _field_read_in_part(transform: BuiltInTransform) -> Fields | None:
    if isinstance(transform, DecodeVideo):
        return transform.field
    if isinstance(transform, DecodeAudio) and transform._keeps_a_part:  # noqa: SLF001
        return transform.field
    return None


def _passes_on(chain: Chain, name: str, example: Callable[[], Sample | None]) -> bool:
    """Returns whether the steps make the same of the first sample if its file cannot be read.

    If a user's function needs the file, the source had better read it ahead, as it does any other.
    """
    if not any(isinstance(transform, Map) for transform in chain.everything):
        return True
    sample = example()
    if not isinstance(sample, dict) or not isinstance(sample.get(name), bytes):
        return False
    unreadable = LazyFile(Span(listing.File(LOCAL, path="")), Fetcher())
    with_bytes = chain.trial(sample)
    with_file = chain.trial({**sample, name: unreadable})
    if with_bytes is None or with_file is None:
        return False

    expected = dict(tree.leaves(with_bytes))
    found = dict(tree.leaves(with_file))
    passed_on = {path: sample[name] for path, leaf in found.items() if leaf is unreadable}
    found |= passed_on
    if not passed_on or found.keys() != expected.keys():
        return False
    return all(_are_equal(found[path], expected[path]) for path in found)


def _are_equal(one: object, other: object) -> bool:
    """Says no where it cannot tell."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Pixels) and isinstance(other, Pixels):
        return np.array_equal(one.chw(), other.chw())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if one is other:
        return True
    if not isinstance(schema.kind_of(one), schema.Array):
        return (one == other) is True
    try:
        return np.array_equal(one, other, equal_nan=True)  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # NumPy refuses some tensors.
        return False
