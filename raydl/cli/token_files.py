"""Opens token files, or says which arguments they need, since few of them describe themselves."""

import io
from collections.abc import Sequence

import numpy as np

from raydl import sources
from raydl.cli.target import Target
from raydl.errors import ArgumentError, DataError
from raydl.formats.arrays.flat import npy_header
from raydl.storage import kinds
from raydl.storage.data_files import first_bytes, is_hidden
from raydl.storage.listing import File
from raydl.storage.stores import Entry, Locator

_USUAL_DTYPES = ("uint16", "uint32")
_USUAL_LENGTH = 2048


def look_like_tokens(files: Sequence[File], format: str | None) -> bool:
    """Tells whether they are `.bin` files of no known format, or flat arrays of a usual dtype."""
    if format is None:
        return max(files, key=lambda file: file.size or 0).path.endswith(".bin")
    return format == "arrays" and flat_integers(files) in _USUAL_DTYPES


def flat_integers(files: Sequence[File]) -> str | None:
    """Returns the dtype of the largest, if all are `.npy` files and it is a row of integers."""
    if not all(file.path.endswith(".npy") for file in files):
        return None
    file = max(files, key=lambda file: file.size or 0)
    start = first_bytes(file.store, Entry(file.path, file.size, file.modified))
    if not start.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    shape, _, dtype = npy_header(file, io.BytesIO(start))
    return dtype.name if len(shape) == 1 and dtype.kind in "iu" else None


def line_for(path: str, dtype: str | None = None) -> str:
    stated = f', dtype="{dtype}"' if dtype else ""
    return f'sources.Tokens("{path}", length={_USUAL_LENGTH}{stated})'


def lone_index(path: str) -> str | None:
    """Returns the index of Megatron in a folder that holds only such files."""
    store, inside = Locator()(path)
    found = store.stat(inside) if store.can_list else None
    if found is None or found.size is not None:
        return None
    names = sorted(entry.path for entry in store.walk(inside, is_hidden, deep=False))
    if not names or not all(name.endswith(".idx") for name in names):
        return None
    is_megatrons = kinds.format_of_folder(store, f"{inside}/{names[0]}") == "megatron"
    return f"{path.rstrip('/')}/{names[0]}" if is_megatrons else None


def open_megatron(target: Target) -> sources.Tokens:
    path = target.path
    if path.endswith(".idx"):
        path = path.removesuffix(".idx")
        store, inside = Locator()(f"{path}.bin")
        if not store.stat(inside):
            raise ArgumentError(
                f"{target.path} is Megatron's index, but its tokens, {path}.bin, do not exist. Put "
                f'that file beside it, and write sources.Tokens("{path}").'
            )
    return sources.Tokens(path, target.length, target.dtype, split=target.split)


def open_windows(target: Target, files: Sequence[File]) -> sources.Tokens:
    if target.length is not None:
        return sources.Tokens(target.path, target.length, target.dtype, split=target.split)

    dtype = target.dtype or _likely_dtype(max(files, key=lambda file: file.size or 0))
    advice = f"Write {line_for(target.path, dtype)}, with your model's length."
    if dtype and not target.dtype:
        advice += " The files do not state their dtype=, so check this guess."
    if flat_integers(files):
        advice += " If each number is a sample, use sources.ArrayFiles, or --format arrays."
    raise ArgumentError(f"{target.path} seems to hold token IDs. {advice}")


def _likely_dtype(file: File) -> str | None:
    """Returns the first with which `Tokens` takes the file, or `None` if it needs none."""
    errors = []
    for dtype in (None, *_USUAL_DTYPES):
        try:
            sources.Tokens(str(file), 1, dtype)
        except (ArgumentError, DataError) as error:
            errors.append(error)
        else:
            return dtype
    raise ArgumentError(
        f"Cannot tell the format of {file}, so choose one with --format. As tokens: {errors[-1]}"
    )
