from raydl.errors import ArgumentTypeError
from raydl.formats.ray_blocks import RayBlockData
from raydl.sources.base import BuiltInSource


class RayDataset(BuiltInSource):
    """A Ray dataset, materialized once. Its blocks stay in the object store.

    Example:
        sources.RayDataset(ray.data.read_csv("s3://bucket/labels.csv").sort("age"))
    """

    def __init__(self, dataset: object) -> None:
        import ray.data

        if not isinstance(dataset, ray.data.Dataset):
            raise ArgumentTypeError(f"dataset must be a ray.data.Dataset, not {dataset!r}.")
        ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
        ordered.context.execution_options.preserve_order = True  # Or no state could be resumed.
        super().__init__(RayBlockData(ordered.materialize().to_arrow_refs()))
