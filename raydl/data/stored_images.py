"""Says where a source's image files lie, so that their headers can be read without the samples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.storage.listing import File, Listing
from raydl.storage.media_files import IMAGES
from raydl.storage.names import extension_of


class ImageFiles(NamedTuple):
    """Images that are each a file. Their sizes are cached together, under the name of `folder`."""

    folder: File
    rows: np.ndarray  # Which of the samples that were asked about they are of.
    file_of_row: Callable[[int], File]


class ImageMembers(NamedTuple):
    """Images that lie in one archive."""

    archive: File
    rows: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    packings: np.ndarray | None = None  # In a zip file, a row of each one's `Packing`.


StoredImages = ImageFiles | ImageMembers


def listed_images(files: Listing, indices: np.ndarray) -> list[StoredImages]:
    folder = File(files.store, files.paths.prefix)
    return [ImageFiles(folder, np.arange(len(indices)), lambda row: files[int(indices[row])])]


def is_image_name(name: str) -> bool:
    return extension_of(name) in IMAGES.extensions


def chosen_field(wanted: str | None, fields: Sequence[str], of_images: Sequence[str]) -> str | None:
    """Returns the field that is `wanted`, or else "image", or else the first that holds images."""
    if wanted is None:
        return "image" if "image" in fields else next(iter(of_images), None)
    if wanted not in fields:
        raise ArgumentError(
            f"No field {wanted!r} holds files. Those that do are {arguments.listed(fields, 40)}."
        )
    return wanted
