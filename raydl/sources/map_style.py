import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from raydl.data import hugging_face
from raydl.data.user_data import DatasetData
from raydl.errors import ArgumentTypeError
from raydl.sources.base import BuiltInSource, Source, StreamSource, class_numbers
from raydl.sources.table.source import Table


class MapStyle(BuiltInSource):
    """Any object with `__len__` and `__getitem__`, such as a torch or Hugging Face dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(DatasetData(dataset))
        if isinstance(getattr(dataset, "classes", None), list):  # As torchvision's have.
            self.classes: list[str] = dataset.classes
            self.labels = class_numbers(getattr(dataset, "targets", None), len(self))
        elif hugging_face.is_dataset(dataset):
            label = hugging_face.class_label(dataset.features.to_dict(), dataset.column_names)
            if label:
                column, self.classes = label
                stored = dataset.select_columns(column).with_format("arrow")[:][column]
                self.labels = class_numbers(stored.to_numpy(), len(self))


def as_source(source: object) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, StreamSource):
        raise ArgumentTypeError(f"{source!r} is a stream, with no indices. Join it with Mix.")
    if isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(
            f"source is a path. Say what it holds, as in sources.ImageFolder({str(source)!r})."
        )
    kind = type(source)
    if hasattr(source, "iloc") or isinstance(source, pa.Table | pa.RecordBatch):
        return Table(source)  # Their own __getitem__ gives columns.
    if kind.__module__.startswith("ray.data"):
        raise ArgumentTypeError("source is a Ray dataset. Wrap it in sources.RayDataset(...).")
    if isinstance(source, Mapping) or not (
        hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    ):
        raise ArgumentTypeError(
            "source must come from raydl.sources, or be indexed by number through __len__ and "
            f"__getitem__, which a {kind.__name__} is not. For a dict of arrays, use Table; "
            "for other iterables, Iterable."
        )
    return MapStyle(source)
