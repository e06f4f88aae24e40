"""Opens or reads the files that samples hold, for many samples at once."""

from collections.abc import Sequence
from dataclasses import replace

from raydl.core import tree
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Unread
from raydl.core.tree import Fields, Path, Tree
from raydl.redaction import redact
from raydl.storage.lazy_file import File, LazyFile, current_opener


def hold_files(samples: Columns) -> bool:
    leaves = tree.leaves(samples.fields)
    lists = (column.values for _, column in leaves if isinstance(column, PerSample))
    return any(tree.holds(values, Unread) for values in lists)


def opened(samples: list[Row], fields: Fields | None = None) -> list[Row]:
    """Turns the `File`s in these fields, or in all, into `LazyFile`s. It reads nothing."""
    if not tree.holds(samples, File):
        return samples
    opener = current_opener()

    def open_leaf(path: Path, leaf: object) -> object:
        if isinstance(leaf, File) and (fields is None or fields.covers(path)):
            return opener.open(leaf)
        return leaf

    return [attempt(tree.map_leaves, sample, open_leaf) for sample in samples]


def read(
    samples: list[Tree], fields: Fields | None = None, kind: type[Unread] = Unread
) -> list[Tree]:
    """Replaces each file of this kind by its bytes. A missing file makes its sample a `Failure`."""
    if not tree.holds(samples, kind):
        return samples
    if issubclass(File, kind):
        samples = opened(samples, fields)
    wanted = [
        (row, path, leaf)
        for row, sample in enumerate(samples)
        for path, leaf in tree.leaves(sample)
        if isinstance(leaf, LazyFile) and (fields is None or fields.covers(path))
    ]
    contents = LazyFile.read_each([file for _, _, file in wanted])

    samples = list(samples)
    for (row, path, _), content in zip(wanted, contents, strict=True):
        if isinstance(samples[row], Failure):
            continue
        if isinstance(content, Exception):
            samples[row] = Failure(content)
        else:
            samples[row] = tree.with_value(samples[row], path, content)
    return samples


def read_all(values: list[Tree]) -> list[Tree]:
    """As `read`, but a missing file raises its error."""
    contents = read(values)
    if contents is not values:
        for content in contents:
            if isinstance(content, Failure):
                raise content.error
    return contents


def naming_files(before: Sequence[Row], after: list[Row]) -> list[Row]:
    """Tells each new failure which `File`s its sample held, since its source cannot know that."""
    named = list(after)
    for row, result in enumerate(after):
        if isinstance(result, Failure) and result.file is None:
            leaves = tree.leaves(before[row])
            paths = dict.fromkeys(redact(leaf.path) for _, leaf in leaves if isinstance(leaf, File))
            named[row] = replace(result, file=", ".join(paths) or None)
    return named
