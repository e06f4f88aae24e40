from raydl.batching.arrays import as_arrays, as_jagged
from raydl.batching.collation import FieldInfo
from raydl.collate.base import BuiltInCollator
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Jagged, rows_of


class Ragged(BuiltInCollator):
    """Joins rows of any length, without padding, into a named tuple `(values, offsets)`.

    Row `i` is `values[offsets[i] : offsets[i + 1]]`.

    Example:
        torch.nn.EmbeddingBag(1000, 16, include_last_offset=True)(*batch["ids"])
    """

    def _collate(self, column: Column, field: FieldInfo, pool: BufferPool) -> Jagged:
        if isinstance(column, Jagged):
            return column
        return as_jagged(as_arrays(rows_of(column, len(column))))
