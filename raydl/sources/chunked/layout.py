"""What a `Chunked` source states about how its rows are stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.redaction import redact
from raydl.storage.listing import File, Listing

_WAYS_TO_READ = ("chunks", "rows", "either")


class Chunk(NamedTuple):
    """A run of rows that `read_chunk` is asked for."""

    file: File | None
    part: int  # The number of its file, or of whatever else the layout lists chunks for.
    number: int  # Among the chunks of that part.
    rows: range  # Counted from the start of the part.
    indices: range  # Counted from the start of the source.


@dataclass(frozen=True, eq=False)
class ChunkLayout:
    """Says how the rows of a `Chunked` source are stored.

    Attributes:
        chunks: For each file, the number of rows in each of its chunks. Without `files`, these
            parts are whatever the format has, such as the fragments of a table.
        files: What `list_files` has returned.
        location: In place of `files`, the path or URI that the format's own library reads.
        fingerprint: A text that changes when the data does. By default it is made of the names and
            sizes of the `files`, so a state stays valid when they move. If an argument chooses what
            is read from them, such as one of their tables, give a text that includes it.
        reads: "chunks" if one row costs as much as its whole chunk, and "rows" if `read_rows` is
            always the better way. With "either", raydl calls `read_rows` unless the sampler keeps
            to chunks.
        in_blocks: Whether the default sampler is `Blocks`, or else `Shuffled`. It decides the
            order, so it must not depend on where the data lies.
        decoded_bytes: The size of all chunks in memory. It lets the loader warn of a slow sampler.
        more_files: Further listings that the rows are read from, such as those of other fields.

    Example:
        files = sources.Chunked.list_files("train-{000..001}.tar")
        layout = sources.ChunkLayout([[512, 512, 40], [512, 7]], files)
    """

    chunks: Sequence[Sequence[int] | np.ndarray]
    files: Listing | None = None
    location: str | None = None
    fingerprint: str | None = None
    reads: Literal["chunks", "rows", "either"] = "chunks"
    in_blocks: bool = True
    decoded_bytes: int = 0
    more_files: Sequence[Listing] = ()

    def __post_init__(self) -> None:
        if self.location is not None:
            object.__setattr__(self, "location", os.fspath(self.location))
        object.__setattr__(self, "chunks", list(self.chunks))
        if not isinstance(self.files, Listing | None):
            raise ArgumentTypeError(
                f"files must be what list_files returns, not {self.files!r:.60}."
            )
        if self.reads not in _WAYS_TO_READ:
            raise ArgumentError(f"reads must be one of {_WAYS_TO_READ}, not {self.reads!r}.")
        for sizes in map(np.asarray, self.chunks):
            if sizes.ndim != 1 or (
                len(sizes) and (sizes.dtype.kind not in "iu" or sizes.min() < 0)
            ):
                raise ArgumentError(
                    "chunks must have a list for each file, with the number of rows in each of its "
                    f"chunks, like [[512, 40], [7]]. It has {sizes.tolist()!r:.60} among them."
                )
        if self.files is not None and len(self.chunks) != len(self.files):
            raise ArgumentError(
                f"chunks has {len(self.chunks):,} lists, but needs one for each of {self.files}."
            )

    @cached_property
    def part_starts(self) -> np.ndarray:
        """The index of each file's first row, and then the number of all rows."""
        return np.cumsum([0, *(np.sum(sizes, dtype=np.int64) for sizes in self.chunks)])

    def require_rows(self) -> None:
        """Raises an error if there are none."""
        if not self.part_starts[-1]:
            raise DataError(f"There are no rows in {self}.")

    @property
    def is_remote(self) -> bool:
        """Whether any of the data has to be fetched."""
        is_uri = "://" in (self.location or "")
        return is_uri or any(files.store.is_remote for files in self.listings)

    @property
    def listings(self) -> list[Listing]:
        """All the listed files, with `files` first."""
        return [files for files in (self.files, *self.more_files) if files is not None]

    def path_of(self, part: int) -> str | None:
        """Says where a part is stored."""
        if self.files is None:
            return self.location
        return str(self.files[part])

    def __str__(self) -> str:
        if self.files is not None:
            return str(self.files)
        if self.location is not None:
            return repr(redact(self.location))
        return "the source"
