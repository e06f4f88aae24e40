from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint
from raydl.errors import ArgumentTypeError, DataError
from raydl.formats import arrow
from raydl.formats.chunked import ChunkedSource
from raydl.storage.context import ReadContext


class RayDataset(ChunkedSource):
    """A Ray dataset, materialized once. Its blocks stay in the object store.

    Example:
        sources.RayDataset(ray.data.read_csv("s3://bucket/labels.csv").sort("age"))
    """

    def __init__(self, dataset: Any) -> None:
        import ray.data

        if not isinstance(dataset, ray.data.Dataset):
            raise ArgumentTypeError(f"dataset must be a ray.data.Dataset, not {dataset!r}.")
        ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
        ordered.context.execution_options.preserve_order = True  # Or no state could be resumed.
        blocks = ordered.materialize().to_arrow_refs()
        look: Any = ray.remote(num_cpus=0)(_describe)
        found = ray.get([look.remote(block) for block in blocks])
        self._blocks = [block for block, (rows, *_) in zip(blocks, found, strict=True) if rows]
        if not self._blocks:
            raise DataError("The Ray dataset has no rows.")
        sizes, schemas, with_nulls, digests = zip(*(each for each in found if each[0]), strict=True)
        self._types = arrow.common_types({f"Block {n}": schema for n, schema in enumerate(schemas)})
        self._digest = fingerprint.digest(np.array(sizes), np.array(digests))
        super().__init__(list(sizes), list(self._types), set().union(*with_nulls))

    def __repr__(self) -> str:
        return f"RayDataset({len(self):,} rows in {len(self._blocks):,} blocks)"

    def _fingerprint(self) -> str:
        return f"RayDataset(blocks #{self._digest})"

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> Any:
        import ray

        block: Any = ray.get(self._blocks[chunk])
        return pa.table(
            {name: block[name].cast(self._types[name]) for name in names}
        ).combine_chunks()


def _describe(block: Any) -> tuple[Any, ...]:
    return block.num_rows, block.schema, arrow.null_paths(block), arrow.digest_of_numbers(block)
