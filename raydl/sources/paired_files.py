"""Files in several folders that belong together by their names, such as images and masks."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping

import numpy as np

from raydl.core import arguments
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.strings import Strings
from raydl.data.base import IndexedData, column_holding
from raydl.data.stored_images import StoredImages, chosen_field, is_image_name, listed_images
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, describe
from raydl.formats.tar.members import decode
from raydl.sources.base import BuiltInSource
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing, list_files
from raydl.storage.names import extension_of
from raydl.storage.splits import SplitArgument
from raydl.storage.stores import Locator

_WILDCARDS = re.compile(r"(\*\*/|(?:[*?]|\[[^]]+\]|\{[^{}]*(?:,|\.\.)[^{}]*\})+)")


class PairedFiles(BuiltInSource):
    """Samples that have one file from each of several folders or globs, paired by name.

    A file's name is its path within the folder, or what the glob's wildcards match, without the
    extension. So "images/*.jpg" pairs with "masks/*_mask.png". Samples are sorted by that name,
    which `column("__key__")` gives. As in a `WebDataset`, `cls`, `txt`, `json` and `npy` files are
    decoded, and all others stay bytes.

    Args:
        fields: For each field, a folder or a glob.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        unpaired: What a file without its partners is: an "error", or to "skip".

    Example:
        pairs = sources.PairedFiles({"image": "scans/images/*.jpg", "mask": "scans/masks/*.png"})
        raydl.Loader(pairs, global_batch_size=8, transform=[T.Decode(masks="mask")])
    """

    def __init__(
        self,
        fields: Mapping[str, str | os.PathLike[str]],
        *,
        split: SplitArgument = None,
        unpaired: str = "error",
        filesystem: object = None,
    ) -> None:
        arguments.choice("unpaired", unpaired, ("error", "skip"))
        if not (isinstance(fields, Mapping) and fields and all(isinstance(n, str) for n in fields)):
            raise ArgumentTypeError(
                'PairedFiles takes a folder or glob for each field, as in {"image": "images", '
                f'"mask": "masks/*.png"}}, not {fields!r:.100}.'
            )
        locate = Locator(filesystem)
        patterns = {field: locate(path)[1] for field, path in fields.items()}
        listings = {
            field: list_files(path, filesystem, lambda file: True, split)
            for field, path in fields.items()
        }
        numbers = {field: _numbers_by_name(field, patterns, listings) for field in fields}
        names = _paired_names(numbers, listings, unpaired)
        paired = {
            field: files.take([numbers[field][name] for name in names])
            for field, files in listings.items()
        }
        super().__init__(PairedData(paired, Strings.of(names)))


def _numbers_by_name(
    field: str, patterns: dict[str, str], listings: dict[str, Listing]
) -> dict[str, int]:
    """Returns the number in its listing of each of a field's files."""
    files = listings[field]
    paths = set(files.paths)
    for other in listings.values():
        # As `*.png` also matches all the files of `*_mask.png`.
        if other.store.scheme == files.store.scheme and (theirs := set(other.paths)) < paths:
            paths -= theirs

    pattern = patterns[field]
    is_literal = files.paths[0].startswith(f"{pattern}/")  # A folder's name may hold brackets.
    expression = re.compile(re.escape(pattern) + "/(.*)" if is_literal else _expression(pattern))
    numbers: dict[str, int] = {}
    for number, path in enumerate(files.paths):
        if path not in paths:
            continue
        match = expression.fullmatch(_without_extension(path))
        if match is None:
            raise ArgumentError(f"Cannot tell which part of {files[number]} is its sample's name.")
        name = "/".join(part.strip("/") for part in match.groups() if part)
        if numbers.setdefault(name, number) != number:
            raise DataError(
                f"Both {files[numbers[name]]} and {files[number]} would be the {field!r} of "
                f"{name!r}. Give a glob that matches only one of them."
            )
    return numbers


def _expression(pattern: str) -> str:
    """Translates a glob to a regular expression for paths without their extension."""
    parts = []
    for number, part in enumerate(_WILDCARDS.split(_without_extension(pattern))):
        if number % 2 == 0:
            parts.append(re.escape(part))
        elif part == "**/":
            parts.append("(.*/)?")
        else:
            parts.append("([^/]*)")
    return "".join(parts) + "(/.*)?"  # The glob may match folders.


def _without_extension(path: str) -> str:
    return posixpath.splitext(path)[0] if extension_of(path) else path


def _paired_names(
    numbers: dict[str, dict[str, int]], listings: dict[str, Listing], unpaired: str
) -> list[str]:
    paired = set.intersection(*map(set, numbers.values()))
    if not paired:
        examples = (f"{field!r} has {min(own, default='')!r}" for field, own in numbers.items())
        raise DataError(
            f"No files share a name: {', '.join(examples)}. Put what differs into the glob, as in "
            '"masks/*_mask.png".'
        )
    for field, own in numbers.items():
        lone = sorted(own.keys() - paired)
        if lone and unpaired == "error":
            lacking = next(other for other in numbers if lone[0] not in numbers[other])
            raise DataError(
                f"{listings[field][own[lone[0]]]} has no {lacking!r}. In all, {len(lone):,} of the "
                f'{len(own):,} files of {field!r} lack a partner. Pass unpaired="skip" to leave '
                "them out."
            )
    return sorted(paired)


class PairedData(IndexedData):
    def __init__(self, files: dict[str, Listing], names: Strings) -> None:
        self._files = files
        self._names = names
        has_json = any(extension_of(own.paths[0]) == ".json" for own in files.values())
        self.traits = Traits(is_fixed_by_files=True, untyped_values=has_json)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"PairedFiles({len(self):,} samples of {arguments.listed(self._files)})"

    def fingerprint(self) -> str:
        fields = (f"{field}: {own.fingerprint()}" for field, own in sorted(self._files.items()))
        return f"PairedFiles({', '.join(fields)})"

    def listings(self) -> list[Listing]:
        return [self._files[field] for field in sorted(self._files)]

    def file_of(self, index: int) -> str:
        return str(next(iter(self._files.values()))[index])

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return [[Span(own[index]) for own in self._files.values()] for index in indices.tolist()]

    def stored_images(self, indices: np.ndarray, field: str | None) -> list[StoredImages] | None:
        of_images = [name for name, files in self._files.items() if is_image_name(files.paths[0])]
        field = chosen_field(field, list(self._files), of_images)
        return listed_images(self._files[field], indices) if field else None

    def stored_column(self, name: str) -> np.ndarray | None:
        if name == "__key__":
            return np.fromiter(self._names, object, len(self))
        field = column_holding(name, list(self._files), "__key__")
        return PairedData({field: self._files[field]}, self._names).column_of_samples(name)

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        files = {field: own for field, own in self._files.items() if field not in unwanted}
        return PairedData(files, self._names)

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        for field, files in self._files.items():
            if context.fetcher.works_ahead(files.store) and field not in context.lazy_fields:
                context.fetcher.start(self._spans(field, indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        contents = [context.files(field, self._spans(field, indices)) for field in self._files]
        return Columns.of_rows(list(map(self._sample, indices.tolist(), *contents)))

    def _spans(self, field: str, indices: np.ndarray) -> list[Span]:
        return [Span(self._files[field][index]) for index in indices.tolist()]

    def _sample(self, index: int, *contents: object) -> Row:
        sample = {}
        for (field, files), content in zip(self._files.items(), contents, strict=True):
            if isinstance(content, Exception):
                return Failure(content)
            sample[field] = content
            if isinstance(content, bytes):
                try:
                    sample[field] = decode(extension_of(files.paths[index]), content)
                except Exception as error:
                    return Failure(DataError(f"{files[index]}: {describe(error)}"))
        return sample
