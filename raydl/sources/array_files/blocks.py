"""Cuts the rows into blocks that follow the chunks of the arrays, which may differ among fields.

With images in chunks of 16 rows and captions in chunks of 64, a block of 64 rows decompresses each
chunk once. Saved states hold the blocks' sizes, so none of this ever changes.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raydl.sources.array_files.field import Field

_LEAST_BYTES = 256 << 10  # Each block has a fixed cost.
_MOST_BYTES = 2 << 20  # A reader holds up to two blocks for each of 64 lanes.
_FEWEST_BLOCKS = 256  # A small source gets smaller blocks, so that it has all those lanes.
_MOST_WASTE = 0.1


class _Chunking(NamedTuple):
    rows: int
    row_bytes: int


def least_rows(fields: Sequence[Field]) -> int:
    """Returns the fewest rows of a whole block. It is all that other files change about one."""
    row_bytes = sum(max(field.row_bytes, 1) for field in fields)
    return min(_LEAST_BYTES // row_bytes, len(fields[0]) // _FEWEST_BLOCKS)


def block_sizes(fields: Sequence[Field]) -> np.ndarray:
    """Returns the number of rows in each block. None reaches into the next file of any field."""
    cuts = np.unique(np.concatenate([field.starts for field in fields])).tolist()
    least = least_rows(fields)
    sizes = []
    for start, stop in itertools.pairwise(cuts):
        parts = [field.part_at(start) for field in fields]
        chunkings = tuple(
            _Chunking(min(part.chunk_rows, len(part)) or 1, max(field.row_bytes, 1))
            for field, (part, _) in zip(fields, parts, strict=True)
        )
        step = _rows_a_block(chunkings, least)
        _, first_row = parts[chunkings.index(_heaviest(chunkings))]
        inner_cuts = np.arange(start + step - first_row % step, stop, step)
        sizes.append(np.diff(inner_cuts, prepend=start, append=stop))
    return np.concatenate(sizes)


def _heaviest(chunkings: Sequence[_Chunking]) -> _Chunking:
    return max(chunkings, key=lambda each: (each.rows > 1) * each.row_bytes)


@lru_cache
def _rows_a_block(chunkings: tuple[_Chunking, ...], least: int) -> int:
    """Returns the smallest size that decompresses little twice, or else the least wasteful."""
    row_bytes = sum(each.row_bytes for each in chunkings)
    main = max(chunkings, key=lambda each: each.row_bytes)
    most = max(_MOST_BYTES // row_bytes, main.rows)
    units = {math.lcm(*(each.rows for each in chunkings)), *(each.rows for each in chunkings)}
    multiples = {unit << doublings for unit in units for doublings in range(most.bit_length())}
    candidates = sorted(size for size in multiples if least <= size <= most)

    def waste(size: int) -> float:
        """On average, a block's chunks hold `rows - gcd` more rows than the block does."""
        extra = sum((each.rows - math.gcd(size, each.rows)) * each.row_bytes for each in chunkings)
        return max(extra / (size * row_bytes), _MOST_WASTE)

    return min(candidates, key=waste)
