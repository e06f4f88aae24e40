"""Finds the arrays that the arguments of `ArrayFiles` name, and checks that their rows match."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.formats.arrays import flat, hdf5, zarr_arrays
from raydl.formats.arrays.base import UNNAMED, StoredArray, Wanted, chosen
from raydl.formats.arrays.open_arrays import OpenArray, is_array
from raydl.sources.array_files.field import Field
from raydl.storage import kinds
from raydl.storage.access import Storage
from raydl.storage.data_files import first_bytes
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.splits import SplitArgument, split_of
from raydl.storage.stores import Entry
from raydl.storage.threads import in_parallel

_NUMBER_OR_HASH = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|\d+")
_READERS = {
    rb"\x93NUMPY": flat.in_npy,
    rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n": hdf5.in_hdf5,  # MATLAB puts a header first.
    rb'.{4}\0{4}\{["} ]': flat.in_safetensors,
}


class Finder:
    """Makes fields of what the user gave, and notes what tells them from other data."""

    def __init__(self, split: SplitArgument, filesystem: object, storage: Storage) -> None:
        self.listings: list[Listing] = []
        self.identities: list[str] = []
        self._split = split
        self._filesystem = filesystem
        self._storage = storage

    def fields_of(self, given: Any, wanted: Wanted) -> dict[str, Field]:
        if _are_paths(given):
            return self._in_files(given, wanted, may_be_fields=True)
        members = dict(_members(given)) if _is_group(given) else {UNNAMED: given}
        names = chosen(members, wanted, "the given arrays")
        if wanted is None:  # In the user's order.
            names = [name for name in members if getattr(members[name], "shape", True)]
        return {name: self._one_field(name, members[name]) for name in names}

    def _one_field(self, name: str, given: Any) -> Field:
        if _are_paths(given):
            fields = self._in_files(given, None, may_be_fields=False)
            if len(fields) != 1:
                raise ArgumentError(
                    f"The field {name!r} needs files of one array each, but {given} has "
                    f"{arguments.listed(fields) or 'none'}. Give the paths alone, with fields=."
                )
            return next(iter(fields.values()))
        if not (is_array(given) or isinstance(given, list | tuple | range)):
            raise ArgumentTypeError(
                f"ArrayFiles takes paths, arrays, or a dict of those, not {given!r:.60}."
            )
        array = OpenArray.of(given if is_array(given) else _as_array(name, given), repr(name))
        _require_rows(array)
        self.identities.append(f"#{array.digest(self._storage)} in chunks of {array.chunk_rows}")
        return Field([array], None, self._storage)

    def _in_files(self, paths: Paths, wanted: Wanted, may_be_fields: bool) -> dict[str, Field]:
        files = zarr_arrays.list_stores(paths, self._filesystem, self._split)
        if files:
            stores = in_parallel(zarr_arrays.files_of_store, list(files))
            self.listings += [files, *stores]
            self.identities += [store.fingerprint() for store in stores]
            find = partial(zarr_arrays.in_zarr, wanted=wanted, storage=self._storage)
            by_file = in_parallel(find, stores, "Opening arrays")
        else:
            files = list_files(paths, self._filesystem, _is_array_file, self._split)
            files.require_ranges()
            self.listings.append(files)
            self.identities.append(files.fingerprint())
            read_headers = partial(_arrays_in, wanted=wanted, storage=self._storage)
            by_file = in_parallel(read_headers, list(files), "Opening arrays")
        if wanted is None:
            by_file = [{name: each for name, each in own.items() if each.shape} for own in by_file]
        for file, arrays in zip(list(files), by_file, strict=True):
            if arrays.keys() != by_file[0].keys():
                raise DataError(
                    f"{file} has the arrays {arguments.listed(arrays) or 'none'}, but {files[0]} "
                    f"has {arguments.listed(by_file[0]) or 'none'}. Name shared ones in fields=."
                )
            for array in arrays.values():
                _require_rows(array)
        fields = {
            name: Field([arrays[name] for arrays in by_file], files, self._storage)
            for name in by_file[0]
        }
        is_listed = not isinstance(paths, str | os.PathLike) and len(paths) == len(files)
        if may_be_fields and list(fields) == [UNNAMED] and not is_listed:
            _refuse_likely_fields(files, fields[UNNAMED])
        return fields


def stored_names(fields: object) -> dict[str, str] | None:
    """Returns the name of each field's array."""
    if fields is None:
        return None
    names = arguments.names("fields", fields)
    stored = list(fields.values()) if isinstance(fields, Mapping) else names
    if not names or not all(isinstance(name, str) for name in stored):
        raise ArgumentError(
            f"fields must be names, or a dict from new names to stored ones, not {fields!r}."
        )
    return {name: own.strip("/") for name, own in zip(names, stored, strict=True)}


def _are_paths(given: object) -> bool:
    several = given if isinstance(given, list | tuple) and given else [given]
    return all(isinstance(each, str | os.PathLike) for each in several)


def _is_group(given: object) -> bool:
    return hasattr(given, "keys") and not is_array(given)


def _members(group: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    names = list(group.keys())
    for name in names if isinstance(group, dict) else sorted(names):
        member = group[name]
        if _is_group(member):
            yield from _members(member, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", member


def _as_array(name: str, values: Sequence[object]) -> np.ndarray:
    if any(getattr(value, "shape", None) for value in values):
        raise ArgumentTypeError(
            f"{name!r} is a list of arrays. If each is a row, pass numpy.stack of them. If each "
            "has many rows, give sources.Concat an ArrayFiles for each."
        )
    return np.asarray(values)


def _is_array_file(file: File) -> bool:
    return kinds.format_of_file(file) == "arrays"


def _arrays_in(file: File, wanted: Wanted, storage: Storage) -> dict[str, StoredArray]:
    start = first_bytes(file.store, Entry(file.path, file.size, file.modified))
    for signature, read in _READERS.items():
        if re.match(signature, start, re.DOTALL):
            return read(file, wanted, storage)
    if file.path.endswith(".npz"):
        raise DataError(f"{file} is a zip archive. Pass numpy.load of it, which reads it whole.")
    raise DataError(f"{file} is no .npy, safetensors or HDF5 file, and no Zarr folder.")


def _require_rows(array: StoredArray) -> None:
    if not array.shape:
        raise DataError(f"{array.place} is a single value, so it has no rows.")


def _refuse_likely_fields(files: Listing, field: Field) -> None:
    """`noisy.npy` and `clean.npy` look just like two shards, except for their names."""
    names = [path.removeprefix(files.paths.prefix) for path in files.paths]
    subjects = list({_NUMBER_OR_HASH.sub("", name): name for name in names}.values())
    has_one_for_each_split = len(set(map(split_of, subjects))) == len(subjects)
    are_paired = min(Counter(np.diff(field.starts).tolist()).values()) > 1
    if are_paired and not has_one_for_each_split:
        raise ArgumentError(
            f"{arguments.listed(subjects, 4)} may be different fields of the same rows. If so, "
            'name them, as in ArrayFiles({"input": "x.npy", "target": "y.npy"}). If they have '
            f'different rows of one field, pass {{"{UNNAMED}": paths}}.'
        )


def require_equal_lengths(fields: dict[str, Field]) -> None:
    if not fields:
        raise DataError("There are no arrays with rows in what ArrayFiles was given.")
    first, *others = fields.values()
    for field in others:
        pairs = zip(first.parts, field.parts, strict=False)
        for one, other in pairs if len(field.parts) == len(first.parts) else ():
            if len(one) != len(other):
                raise DataError(
                    f"{one.place} has {len(one):,} rows, but {other.place} has {len(other):,}. "
                    "Name the arrays that have a row for each sample in fields=."
                )
        if len(field) != len(first):
            lengths = ", ".join(f"{name!r} has {len(each):,}" for name, each in fields.items())
            raise DataError(f"The fields must have equally many rows, but {lengths}.")
    if not len(first):
        raise DataError(f"There are no rows in {first.files or first.parts[0].place}.")
