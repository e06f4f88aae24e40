from typing import Any

from raydl.batching.collation import Collator
from raydl.batching.stacking import as_arrays, as_jagged
from raydl.core.buffers import BufferPool
from raydl.core.columns import Jagged, rows_of


class Ragged(Collator):
    """Joins rows of any length, without padding, into a named tuple `(values, offsets)`.

    Row `i` is `values[offsets[i] : offsets[i + 1]]`.

    Example:
        torch.nn.EmbeddingBag(1000, 16, include_last_offset=True)(*batch["ids"])
    """

    def _collate(self, column: Any, pool: BufferPool) -> Jagged:
        if isinstance(column, Jagged):
            return column
        return as_jagged(as_arrays(rows_of(column, len(column))))
