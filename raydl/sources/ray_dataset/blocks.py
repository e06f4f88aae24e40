"""Arrow tables in Ray's object store."""

from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint
from raydl.data import arrow, digests
from raydl.data.chunked_tables import ChunkedTables
from raydl.errors import DataError
from raydl.storage.context import ReadContext


class RayBlockData(ChunkedTables):
    def __init__(self, blocks: list[Any]) -> None:
        import ray

        look: Any = ray.remote(num_cpus=0)(_describe)
        found = ray.get([look.remote(block) for block in blocks])
        for refusal in (each for each in found if isinstance(each, DataError)):
            raise refusal
        self._blocks = [block for block, (rows, *_) in zip(blocks, found, strict=True) if rows]
        if not self._blocks:
            raise DataError("The Ray dataset has no rows.")
        sizes, schemas, with_nulls, numbers, values = zip(
            *(each for each in found if each[0]), strict=True
        )
        names = list(dict.fromkeys(name for schema in schemas for name in schema.names))
        places = {f"Block {number}": schema for number, schema in enumerate(schemas)}
        self._types, conflict = arrow.common_types(places, names)
        if conflict:
            raise DataError(conflict)
        self._digest = fingerprint.digest(np.array(sizes), np.array(numbers))
        self._content = fingerprint.digest(np.array(values))
        super().__init__(list(sizes), names, arrow.Nulls(set().union(*with_nulls)))

    def __repr__(self) -> str:
        return f"RayDataset({len(self):,} rows in {len(self._blocks):,} blocks)"

    def fingerprint(self) -> str:
        return f"RayDataset(blocks #{self._digest})"

    def content(self) -> str:
        return f"rows #{self._content}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return dict(self._types)

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        import ray

        block: pa.Table = ray.get(self._blocks[chunk])
        return pa.table(
            {name: arrow.cast(block[name], self._types[name]) for name in names}
        ).combine_chunks()


def _describe(block: pa.Table) -> tuple[Any, ...] | DataError:
    try:
        arrow.refuse_pickles(block.schema)
    except DataError as error:  # As a result, it reaches the caller with its own type.
        return error
    known_by = digests.digest_of_numbers(block), digests.digest_of_values(block)
    return block.num_rows, block.schema, arrow.null_paths(block), *known_by
