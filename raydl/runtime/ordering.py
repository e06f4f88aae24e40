"""Joins a source and a sampler into an order."""

from collections.abc import Iterable, Mapping

import numpy as np

from raydl.core import arguments
from raydl.data.base import IndexedData
from raydl.data.origins import Origin, as_origin
from raydl.errors import ArgumentError, ArgumentTypeError, warn
from raydl.order.base import Order
from raydl.order.indexed import IndexedOrder
from raydl.samplers import Blocks, Sequential, Shuffled
from raydl.samplers.base import schedule_of
from raydl.sources.base import Source, StreamSource, data_of, stream_data
from raydl.storage.context import CHUNK_BYTES_KEPT
from raydl.streams.order import StreamOrder


def order_of(source: Source | StreamSource, sampler: object, batch_size: int, seed: int) -> Order:
    """Returns the order of a loader. Without a sampler, it chooses one that suits the source."""
    if isinstance(source, StreamSource):
        if sampler is not None:
            raise ArgumentError("A stream has no indices for a sampler to choose.")
        return StreamOrder(stream_data(source), batch_size, seed)
    data = data_of(source)
    if not len(data):
        raise ArgumentError(f"The source has no samples: {source!r}.")
    if sampler is None:
        sampler = Blocks() if data.traits.is_chunked else Shuffled()
    schedule = schedule_of(sampler, data, batch_size)
    decoded_bytes = data.traits.decoded_bytes
    if decoded_bytes > CHUNK_BYTES_KEPT and not isinstance(sampler, Blocks | Sequential):
        warn(
            f"{schedule.name} may draw from anywhere in {decoded_bytes / 1e9:.1f} GB of chunks, "
            "such as row groups. That is more than a reader keeps, so each batch may read many of "
            "them again. samplers.Blocks() reads each once; tar and TFRecord files suit any "
            "sampler."
        )
    return IndexedOrder(data, schedule, batch_size, seed)


def ids_of(order: Order, samples: object, name: str) -> np.ndarray:
    """Returns the indices or IDs of the samples that an argument names by indices or origins."""
    given = samples.tolist() if hasattr(samples, "tolist") else samples
    if isinstance(given, str | bytes | Mapping | Origin) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of indices or origins, not {given!r:.100}.")
    indices = []
    wanted = []
    for each in given:
        if isinstance(each, list | tuple | dict):
            wanted.append(as_origin(each))
        else:
            indices.append(arguments.integer(f"An index in {name}", each))
    found = np.array(indices, np.int64)
    if isinstance(order.data, IndexedData):
        arguments.check_in_range(name, found, len(order.data))
    elif indices:
        raise ArgumentTypeError(
            f"A stream has no indices, so {name} takes origins, as Loader.origins() gives them."
        )
    return np.append(found, order.data.ids_of(wanted)) if wanted else found
