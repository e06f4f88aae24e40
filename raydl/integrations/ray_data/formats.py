"""NumPy batches as Arrow tables, data frames and rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.data.block import BlockAccessor

from raydl.batch import Batch, TupleBatch
from raydl.batching.results import RaggedBatch
from raydl.core import tree
from raydl.errors import ArgumentError

FORMATS = ("default", "numpy", "pandas", "pyarrow", None)


def convert(batch: object, batch_format: str | None) -> Any:
    if batch_format in ("default", "numpy"):
        return batch
    table = to_arrow(batch)
    return BlockAccessor.for_block(table).to_pandas() if batch_format == "pandas" else table


def to_arrow(batch: object) -> Any:
    """Nested fields become columns with dotted names."""
    columns = {
        tree.dotted(path): _as_ray_column(leaf) for path, leaf in tree.leaves(_row_aligned(batch))
    }
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(columns)).to_arrow()


def real_rows(batch: Any) -> Iterator[Any]:
    """The samples of a batch, without its fillers."""
    fields = _row_aligned(batch)
    for row in np.flatnonzero(batch.valid):
        yield tree.map_leaves(fields, lambda _, leaf, row=row: _plain(leaf[row]))  # type: ignore[misc]


def real_table(batch: Any) -> Any:
    table = to_arrow(batch)
    if batch.valid.all():
        return table
    return BlockAccessor.for_block(table).take(np.flatnonzero(batch.valid).tolist())


def _row_aligned(batch: object) -> Any:
    if not isinstance(batch, Batch | TupleBatch):
        raise ArgumentError(
            "This loader has a collate function, whose results cannot be turned into rows or "
            "tables. Use iter_torch_batches(), or a loader without that function."
        )
    if isinstance(batch, Batch) and "cu_seq_lens_q" in batch:
        raise ArgumentError(
            "A flattened batch cannot be turned into rows or tables. Use iter_torch_batches() or "
            "iter_batches(), or a loader without collate.Flattened()."
        )
    return _without_ragged(batch)


def _without_ragged(node: object) -> Any:
    if isinstance(node, RaggedBatch):
        return np.fromiter(np.split(node.values, node.offsets[1:-1]), object)
    if not tree.is_branch(node):
        return node
    return tree.rebuild(node, [_without_ragged(child) for _, child in tree.children(node)])


def _as_ray_column(leaf: np.ndarray) -> Any:
    return leaf.tolist() if leaf.dtype == object else leaf


def _plain(value: object) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_) else value
