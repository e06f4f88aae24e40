"""Chooses the files that a source leaves unread, and the video windows that it leaves undecoded."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from raydl.core import schema, tree
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError
from raydl.imaging.lazy_image import Pixels
from raydl.imaging.stacked import is_stacked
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
        before = _steps_before_a_partial_read(chain, name)
        if before is not None and _passes_on(before, name, example):
            lazy.add(name)
    return frozenset(lazy)


def lazy_clips(chain: Chain, names: Sequence[str]) -> frozenset[str]:
    """Returns those of a source's clips that reach an image step before anything needs arrays."""
    return frozenset(name for name in names if _stays_a_clip(chain, name))


def require_one_draw_for_frames(chain: Chain, names: Iterable[str], fields: Schema) -> None:
    """Refuses a step that would draw for each frame of a video window that is no lazy clip.

    A clip's frames always share their draws, and adding a `Map` must not change that in silence.
    """
    for name in names:
        if not (tree.has(fields, (name,)) and is_stacked(tree.get(fields, (name,)))):
            continue
        for _, transform, aliases in _with_aliases(chain, name):
            if isinstance(transform, Map):  # Its function gets all the frames in one call.
                continue
            step = step_of(transform)
            for alias in _named_by(step.fields or step.moves, aliases):
                if step.view_of((alias, 0)) != step.view_of((alias, 1)):
                    raise ArgumentError(
                        f"{step.name} would draw for each frame of the window {alias!r}, since "
                        "that reaches it as an array and not as a clip. To give each camera one "
                        f"draw for all its frames, name the cameras in shared=, as in [{alias!r}]."
                    )


def _stays_a_clip(chain: Chain, name: str) -> bool:
    for _, transform, aliases in _with_aliases(chain, name):
        if isinstance(transform, Map):
            if transform._may_touch(Fields(aliases)):  # noqa: SLF001
                return False
        elif isinstance(transform, Decode):
            if _named_by(transform.field, aliases) and not transform._keeps_clips:  # noqa: SLF001
                return False
        elif _named_by(step_of(transform).fields, aliases):
            return True
    return False


def _steps_before_a_partial_read(chain: Chain, name: str) -> Chain | None:
    for place, transform, aliases in _with_aliases(chain, name):
        if _named_by(_field_read_in_part(transform), aliases):
            return chain.head(place)
    return None


def _with_aliases(chain: Chain, name: str) -> Iterator[tuple[int, BuiltInTransform, list[str]]]:
    """Yields each transform, with its outer step's place and the names that a field has had."""
    aliases = [name]
    for place, outer in enumerate(chain.transforms):
        for transform in (outer, *step_of(outer).inner):
            if isinstance(transform, Rename):
                renamed = [new for old in aliases for new in transform.names.get(old, ())]
                aliases = list(dict.fromkeys(aliases + renamed))
            yield place, transform, aliases


def _named_by(fields: Fields | None, names: list[str]) -> list[str]:
    return [name for name in names if fields is not None and fields.matching((name,))]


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
