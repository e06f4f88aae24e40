"""Joins the images of a batch's rows into the arguments of a vision-language model."""

import math
from typing import Any

import numpy as np

from raydl.core import tree
from raydl.core.columns import Columns, PerSample, field_names
from raydl.errors import ArgumentError

GRIDS = "image_grid_thw"
FIELDS = ("pixel_values", GRIDS)
TOKEN_TYPES = "mm_token_type_ids"
_UNPROCESSED = (
    "The samples have images, or tokens for them, but no pixel_values. Give the loader "
    "transform=[T.ProcessImages(processor)]. For text alone, use the processor's tokenizer, and "
    "leave the images out with T.Select."
)


def refuse_undecoded(samples: Columns) -> None:
    """A model would ignore image files among its arguments, and train on their placeholders."""
    fields = samples.fields
    first = fields.values[0] if isinstance(fields, PerSample) and len(fields) else fields
    if isinstance(first, dict) and TOKEN_TYPES in first:
        rows: list[Any] = samples.rows()
        if tree.holds([row.get("images") for row in rows], bytes):
            raise ArgumentError(_UNPROCESSED)


def joined(samples: Columns, is_delivered: np.ndarray) -> dict[str, np.ndarray]:
    """Concatenates the rows' images. As in a processor's output, without any there is no field."""
    names = field_names(samples)
    if "pixel_values" not in names:
        if "images" in names or TOKEN_TYPES in names:
            raise ArgumentError(_UNPROCESSED)
        return {}
    if GRIDS in names and TOKEN_TYPES not in names:
        raise ArgumentError(f"The samples have {GRIDS}, but no {TOKEN_TYPES} to place them by.")

    rows: list[Any] = samples[np.flatnonzero(is_delivered)].rows()
    inputs = {}
    for name in FIELDS:
        parts = [np.asarray(row[name]) for row in rows if row.get(name) is not None]
        # One image may come without the axis that counts them.
        parts = [part[None] if part.ndim in (1, 3) else part for part in parts if len(part)]
        if parts:
            inputs[name] = np.concatenate(parts)
    return inputs


def rope_positions(
    positions: np.ndarray, is_image: np.ndarray, grids: np.ndarray | None
) -> np.ndarray:
    """Returns the M-RoPE positions of documents that lie end to end, with the shape (4, tokens).

    Such a model only works them out for a row of one document, and takes plain positions as they
    are. Row 0 has those, by which it finds the documents. The others are time, height and width:

        token   a  b  [image of 2x3 tokens]  c
        time    0  1    2  2  2  2  2  2     5
        height  0  1    2  2  2  3  3  3     5
        width   0  1    2  3  4  2  3  4     5
    """
    result = np.tile(positions.astype(np.int64), (4, 1))
    places = np.flatnonzero(is_image)
    if grids is None:
        return result
    patches = int(grids.prod(axis=1).sum())
    merge = math.isqrt(patches // len(places)) if len(places) else 0
    if merge**2 * len(places) != patches or (grids[:, 0] != 1).any():
        raise ArgumentError(f"{len(places)} image tokens don't fit the grids {grids.tolist()}.")

    document_ends = np.append(np.flatnonzero(positions == 0), len(positions))
    taken = 0
    for rows, columns in (grids[:, 1:] // merge).tolist():
        count = rows * columns
        start = places[taken]
        stop = start + count
        end = document_ends[np.searchsorted(document_ends, start, side="right")]
        result[1:, start:stop] = result[1, start] + np.indices((1, rows, columns)).reshape(3, -1)
        result[1:, stop:end] -= count - max(rows, columns)
        taken += count
    return result
