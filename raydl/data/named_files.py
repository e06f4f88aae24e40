"""Adds to a source's rows the files that their columns name, as `files=` asks for."""

import copy
import os
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydl.core import arguments, schema
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure
from raydl.core.schema import Schema
from raydl.core.tree import Path
from raydl.data import arrow
from raydl.data.base import ROWS_FOR_AN_EXAMPLE, IndexedData
from raydl.data.chunks import Chunks
from raydl.data.origins import Origin
from raydl.data.stored_images import ImageFiles, StoredImages, chosen_field, is_image_name
from raydl.data.time_units import TimeUnit, of_columns
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import File
from raydl.storage.names import extension_of
from raydl.storage.stores import LOCAL, Commit, Locator

Pattern: TypeAlias = str | os.PathLike[str]
FilesArgument: TypeAlias = Mapping[str, Pattern | Sequence[Pattern]] | None
ReadColumns = Callable[[list[str]], pa.Table]  # Returns some columns of all the rows.
_Named = File | list[File | None] | None  # What one field of one row names.
_CHAT_FIELDS = ("conversations", "messages")


def with_files(
    rows: IndexedData, files: FilesArgument, read_columns: ReadColumns, filesystem: object
) -> IndexedData:
    """Returns the rows with a further field for each entry of `files`."""
    if not isinstance(files or {}, Mapping):
        raise ArgumentTypeError(f'files must be like {{"image": "{{id}}.jpg"}}, not {files!r}.')
    if not files:
        return rows
    locate = Locator(filesystem, for_samples=True)
    fields = {name: _Field(patterns, locate) for name, patterns in files.items()}
    names = dict.fromkeys(name for field in fields.values() for name in field.names)
    values = arrow.as_arrow(read_columns(list(names)))
    templates = [template for field in fields.values() for template in field.templates]

    def paths_of_row(index: int) -> list[str]:
        (row,) = values.slice(index, 1).to_pylist()
        return [path for template in templates for path in template.paths(row) if path]

    locate.prepare(len(values), paths_of_row)
    return WithFiles(rows, fields, values, locate.commits())


class WithFiles(IndexedData):
    """It holds the columns that paths are made of, so files are fetched ahead of their rows."""

    reads_unlisted_files = True

    def __init__(
        self,
        rows: IndexedData,
        fields: dict[str, "_Field"],
        values: pa.Table,
        commits: list[Commit],
    ) -> None:
        self._rows = rows
        self._commits = commits
        self._fields = fields
        self._values = values
        self._lists = [each.name for each in values.schema if arrow.is_list(each.type)]
        self.traits = replace(rows.traits, varied_rows=())
        if rows.traits.varied_rows and isinstance(example := self.example(), dict):
            # Transforms are tried on these rows, for which any file will do.
            files = {name: example[name] for name in fields}
            varied = tuple(row | files for row in rows.traits.varied_rows)  # type: ignore[operator]
            self.traits = replace(rows.traits, varied_rows=varied)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"{self._rows!r} with the files {arguments.listed(self._fields)}"

    def inner_sources(self) -> list[IndexedData]:
        return [self._rows]

    def fingerprint(self) -> str:
        return self._rows.fingerprint()

    def commits(self) -> list[Commit]:
        return [*self._rows.commits(), *self._commits]

    def chunks(self) -> Chunks:
        return self._rows.chunks()

    def stored_column(self, name: str) -> np.ndarray | None:
        return None if name in self._fields else self._rows.column(name)

    def schema(self) -> Schema | None:
        # A file holds bytes in any case, and it may be a recording of hours.
        sample = self._first_good_sample(lazy_fields=self._fields)
        return None if sample is None else schema.infer(sample)

    def arrow_types(self) -> dict[str, pa.DataType]:
        stored = self._rows.arrow_types()
        return {name: kind for name, kind in stored.items() if name not in self._fields}

    def time_units(self) -> dict[Path, TimeUnit]:
        return of_columns(self.arrow_types())

    def local_paths(self) -> list[str]:
        templates = [each for field in self._fields.values() for each in field.templates]
        folders = filter(None, (template.local_folder() for template in templates))
        return [*self._rows.local_paths(), *folders]

    def file_of(self, index: int) -> str | None:
        named = [own[0] for own in self._named(np.array([index])).values()]
        return ", ".join(str(span.file) for span in _spans(named)) or self._rows.file_of(index)

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        return self._rows.origins_of(ids) if self.listings() else super().origins_of(ids)

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        return self._rows.ids_of(wanted) if self.listings() else super().ids_of(wanted)

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        by_row = zip(*self._named(indices).values(), strict=True)
        pairs = zip(self._rows.files_of(indices), by_row, strict=True)
        return [[*stored, *_spans(named)] for stored, named in pairs]

    def stored_images(self, indices: np.ndarray, field: str | None) -> list[StoredImages] | None:
        """Of a list of files, it takes the first."""
        examples = self._named(np.arange(min(len(self), ROWS_FOR_AN_EXAMPLE)))
        of_images = [name for name, named in examples.items() if _may_be_images(named)]
        field = chosen_field(field, list(self._fields), of_images)
        if field is None:
            return None
        firsts = (_spans([own])[:1] for own in self._named(indices)[field])
        files = {row: span.file for row, spans in enumerate(firsts) for span in spans}
        # The files may lie anywhere, so their pattern stands for their folder.
        folder = File(LOCAL, os.path.abspath(self._fields[field].templates[0].pattern))
        return [ImageFiles(folder, np.fromiter(files, np.int64), files.__getitem__)]

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        rows = self._rows.for_windows(unwanted)
        rows = self._rows if rows is None else rows
        fields = {name: own for name, own in self._fields.items() if name not in unwanted}
        if not fields:
            return rows
        view = copy.copy(self)
        vars(view).update(_rows=rows, _fields=fields)
        return view

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        self._rows.prefetch(indices, context)
        for name, named in self._named(indices).items():
            if name not in context.lazy_fields:
                context.fetcher.start(_spans(named))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        samples = self._rows.read(indices, keys, context)
        contents = {
            name: _contents(name, named, context) for name, named in self._named(indices).items()
        }
        are_all_read = not any(
            isinstance(value, Exception) for values in contents.values() for value in values
        )
        if are_all_read and isinstance(samples.fields, dict):
            added = {name: PerSample(values) for name, values in contents.items()}
            return Columns(samples.fields | added, len(samples))
        by_row = (
            dict(zip(contents, own, strict=True)) for own in zip(*contents.values(), strict=True)
        )
        return Columns.of_rows(list(map(_joined, samples.rows(), by_row)))

    def _named(self, indices: np.ndarray) -> dict[str, list[_Named]]:
        rows = self._values.take(indices).to_pylist()
        for name in self._lists:
            for row in rows:
                row[name] = row[name] or []
        return {name: list(map(field.files, rows)) for name, field in self._fields.items()}


class _NoPathError(DataError):
    """A field has no path at all, as opposed to a gap in a list of paths."""


def _as_list(named: _Named) -> list[File | None]:
    return named if isinstance(named, list) else [named]


def _spans(named: Sequence[_Named]) -> list[Span]:
    return [Span(file) for own in named for file in _as_list(own) if file]


def _may_be_images(named: Sequence[_Named]) -> bool:
    """A URL often has no extension."""
    paths = [span.file.path.partition("?")[0] for span in _spans(named)]
    return any(is_image_name(path) or not extension_of(path) for path in paths)


def _contents(field: str, named: list[_Named], context: ReadContext) -> list[object]:
    """Returns each row's value of a field, or the error of its first file that is lacking."""
    found = iter(context.files(field, _spans(named)))
    unnamed = DataError(f"the path of {field!r} is empty, or made from a null")
    values: list[object] = []
    for own in named:
        contents = [next(found) if file else unnamed for file in _as_list(own)]
        if own is None:
            values.append(_NoPathError(*unnamed.args))
        elif errors := [each for each in contents if isinstance(each, Exception)]:
            values.append(errors[0])
        else:
            values.append(contents if isinstance(own, list) else contents[0])
    return values


def _joined(row: Row, contents: dict[str, object]) -> Row:
    if not isinstance(row, dict):
        return row
    if any(name in row for name in _CHAT_FIELDS):
        # A chat may be only text. Its placeholders say how many images it needs, and `Chat` checks.
        pathless = [name for name, value in contents.items() if isinstance(value, _NoPathError)]
        contents = contents | dict.fromkeys(pathless)
    errors = [value for value in contents.values() if isinstance(value, Exception)]
    if not errors:
        return row | contents
    error = errors[-1]
    return Failure(DataError(*error.args) if isinstance(error, _NoPathError) else error)


class _Field:
    """One entry of `files=`: a pattern, or a list of them."""

    def __init__(self, patterns: Pattern | Sequence[Pattern], locate: Locator) -> None:
        self._is_list = isinstance(patterns, list | tuple)
        given: Sequence[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
        if not given or not all(isinstance(each, str | os.PathLike) for each in given):
            raise ArgumentTypeError(
                f'Each value of files must be like "{{id}}.jpg", or a list of such: {patterns!r}.'
            )
        self.templates = [_Template(os.fspath(each), locate) for each in given]
        self.names = [name for template in self.templates for name in template.names]

    def files(self, row: dict[str, object]) -> _Named:
        if not self._is_list:
            return self.templates[0].files(row)
        return [file for template in self.templates for file in _as_list(template.files(row))]


class _Template:
    """A path like "photos/{id:06d}.jpg". Relative ones start from today's working folder."""

    def __init__(self, pattern: str, locate: Locator) -> None:
        try:
            self._parts = list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ArgumentError(f"Cannot fill in {pattern!r}: {error}.") from None
        self.names = list(dict.fromkeys(name for _, name, *_ in self._parts if name is not None))
        if not self.names:
            raise ArgumentError(f'{pattern!r} names no column. Write it like "photos/{{id}}.jpg".')
        self.pattern = pattern
        self._locate = locate

    def local_folder(self) -> str | None:
        """The folder before the first column's name."""
        folder = os.path.dirname(self._parts[0][0])
        if not folder or "://" in self._parts[0][0]:
            return None
        store, path = self._locate(folder)
        return None if store.is_remote else path

    def files(self, row: dict[str, object]) -> _Named:
        files = [File(*self._locate(path)) if path else None for path in self.paths(row)]
        has_lists = any(isinstance(row[name], list) for name in self.names)
        return files if has_lists else files[0]

    def paths(self, row: dict[str, object]) -> list[str | None]:
        """A list among the values gives a path for each item. Several lists go side by side."""
        values = {name: row[name] for name in self.names}
        lists = {name: value for name, value in values.items() if isinstance(value, list)}
        if not lists:
            return [self._path(values)]
        if len(set(map(len, lists.values()))) > 1:
            raise DataError(f"Cannot make paths from {values}: the lists differ in length.")
        places = zip(*lists.values(), strict=True)
        return [self._path(values | dict(zip(lists, items, strict=True))) for items in places]

    def _path(self, values: dict[str, object]) -> str | None:
        if any(value is None for value in values.values()):
            return None
        try:
            path = "".join(
                text + ("" if name is None else format(values[name], spec or ""))
                for text, name, spec, _ in self._parts
            )
        except ValueError as error:
            raise ArgumentError(f"Cannot make a path from {values}: {error}.") from None
        return None if "\0" in path else path
