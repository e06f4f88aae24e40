"""What Hugging Face's datasets, and the Parquet files that they write, say about themselves."""

import contextlib
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.data.digests import digest_of_values

_PAUSE = "SLEEP_TIME_ON_THREADS_SHUTDOWN"
_ROWS_DIGESTED = 256


def is_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_streaming(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


@contextlib.contextmanager
def without_pauses() -> Iterator[None]:
    """A shuffled dataset sleeps 5 s as each iterator ends, in case its process is about to exit."""
    settings = vars(sys.modules["datasets.config"]) if "datasets.config" in sys.modules else {}
    before, settings[_PAUSE] = settings.get(_PAUSE), 0
    try:
        yield
    finally:
        settings[_PAUSE] = before


def describe_streaming(dataset: Any) -> str:
    """What it says of itself without being read."""
    names = (dataset.info.dataset_name, dataset.config_name, dataset.split)
    return f"{dataset.num_shards} shards of {'/'.join(map(str, names))}"


def digest(dataset: Any) -> str:
    """Of stored rows, since its own fingerprint is random after some `map`s."""
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _ROWS_DIGESTED)).astype(int)
    return digest_of_values(dataset.with_format("arrow")[rows.tolist()])


def class_label(
    features: Mapping[str, object], names: Collection[str]
) -> tuple[str, list[str]] | None:
    """The column that is a `ClassLabel`, and its classes. Of several, only "label" counts."""
    found = {
        name: list(feature["names"])
        for name, feature in features.items()
        if name in names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    name = next(iter(found)) if len(found) == 1 else "label"
    return (name, found[name]) if name in found else None


def stored_class_label(schema: pa.Schema, names: Collection[str]) -> tuple[str, list[str]] | None:
    try:
        return class_label(json.loads(schema.metadata[b"huggingface"])["info"]["features"], names)
    except (AttributeError, KeyError, TypeError, ValueError):  # Another program wrote the file.
        return None
