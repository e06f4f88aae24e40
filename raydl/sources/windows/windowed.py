"""Checks the argument `offsets`, and says which part of a sample each entry of it means."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydl.core import arguments, tree
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError

Key = str | int  # A field at the top of a sample, or a position in a tuple.


@dataclass(frozen=True)
class Windowed:
    """One entry of `offsets`."""

    name: Key
    offsets: tuple[int, ...]
    tops: tuple[Key, ...]  # The fields at the top of a sample that it names, or lies in.
    inside: Fields | None = None  # If it is no such field itself.

    @property
    def mask(self) -> str:
        return f"{self.name}_is_pad"

    def parts_of(self, sample: Tree) -> list[Path]:
        """Returns the paths that gain a time axis."""
        if self.inside is None:
            return [(self.name,)]
        paths: list[Path] = []
        self.inside.replace(sample, lambda path, _: paths.append(path))
        return paths


def parse(offsets: object, fields: Schema | None) -> list[Windowed]:
    """Without the schema, which perhaps only the readers can find, names are taken as they are."""
    if not isinstance(offsets, Mapping) or not offsets:
        raise ArgumentTypeError(
            f'offsets must be like {{"action": range(16), "image": [-1, 0]}}, not {offsets!r:.80}.'
        )
    entries = [_entry(name, _checked(name, own), fields) for name, own in offsets.items()]
    if fields is not None:
        _refuse_clashes(entries, fields)
    return entries


def _checked(name: object, offsets: object) -> tuple[int, ...]:
    what = f"offsets[{name!r}]"
    if arguments.vector(what, offsets).dtype.kind == "f" and np.size(offsets):  # type: ignore[arg-type]
        raise ArgumentTypeError(
            f"{what} must be integers, since they count rows. For a time, pass "
            "round(seconds * fps)."
        )
    steps = arguments.integers(what, offsets)
    if not len(steps):
        raise ArgumentError(f"{what} is empty. For the sample's own row, leave the field out.")
    return tuple(steps.tolist())


def _entry(name: object, offsets: tuple[int, ...], fields: Schema | None) -> Windowed:
    if not isinstance(name, str | int):
        raise ArgumentTypeError(f"The keys of offsets must be names of fields, not {name!r}.")
    if fields is None or tree.has(fields, (name,)):
        return Windowed(name, offsets, tops=(name,))
    try:
        paths = Windowed(name, offsets, tops=(), inside=Fields(name)).parts_of(fields)
    except ArgumentError as error:
        raise ArgumentError(f"offsets: {error}") from None
    tops = tuple(dict.fromkeys(path[0] for path in paths))
    return Windowed(name, offsets, tops, inside=Fields(name))


def _refuse_clashes(entries: list[Windowed], fields: Schema) -> None:
    named: dict[Path, Key] = {}
    for entry in entries:
        if isinstance(fields, dict) and entry.mask in fields:
            raise ArgumentError(
                f"Windows adds the field {entry.mask!r}, but the source has one. Leave that out "
                "of the source, as with columns=."
            )
        for part in entry.parts_of(fields):
            for path, _ in tree.leaves(tree.get(fields, part), part):
                if named.setdefault(path, entry.name) != entry.name:
                    raise ArgumentError(
                        f"offsets names the field {tree.dotted(path)!r} twice, as {named[path]!r} "
                        f"and as {entry.name!r}. Keep one of them."
                    )
