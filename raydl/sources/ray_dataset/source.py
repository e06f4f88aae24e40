"""The public class, which chooses between materialized blocks and a running pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raydl.core import arguments
from raydl.errors import ArgumentTypeError
from raydl.sources.base import BuiltInSource, StreamSource
from raydl.sources.ray_dataset.blocks import RayBlockData
from raydl.sources.ray_dataset.pipeline import RayPipelineData

if TYPE_CHECKING:
    from ray.data import Dataset


class RayDataset(BuiltInSource):
    """A Ray dataset, materialized once. Its blocks stay in the object store.

    With `materialize=False` the result is a stream instead. The pipeline then runs anew each
    epoch, in order and in bounded memory, and resumes by running again and skipping.

    Example:
        sources.RayDataset(ray.data.read_csv("s3://bucket/labels.csv").sort("age"))
    """

    def __new__(
        cls, dataset: object = None, materialize: bool = True, *_: object, **__: object
    ) -> Any:
        if cls is RayDataset and not arguments.flag("materialize", materialize):
            return StreamSource(RayPipelineData(_in_order(dataset)))
        return super().__new__(cls)

    def __init__(self, dataset: object, materialize: bool = True) -> None:
        super().__init__(RayBlockData(_in_order(dataset).materialize().to_arrow_refs()))


def _in_order(dataset: object) -> Dataset:
    """Returns a copy of the dataset whose rows come in the same order every time."""
    import ray.data

    if not isinstance(dataset, ray.data.Dataset):
        raise ArgumentTypeError(f"dataset must be a ray.data.Dataset, not {dataset!r}.")
    ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True  # Or no state could be resumed.
    return ordered
