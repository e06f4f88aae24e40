"""Whatever a user calls a source, as one of raydl's."""

import sys

from raydl.data import hugging_face
from raydl.errors import ArgumentError
from raydl.sources.base import Source, StreamSource, data_of, stream_data
from raydl.sources.iterable.source import Iterable
from raydl.sources.map_style import as_source
from raydl.streams.base import StreamData
from raydl.streams.indexed import IndexedStream


def adapted(source: object) -> Source | StreamSource:
    if isinstance(source, StreamSource):
        return source
    return Iterable(source) if _is_only_iterable(source) else as_source(source)


def as_stream(source: Source | StreamSource) -> StreamData:
    if isinstance(source, StreamSource):
        return stream_data(source)
    if not len(source):
        raise ArgumentError(f"The source has no samples: {source!r}.")
    return IndexedStream(data_of(source))


def _is_only_iterable(source: object) -> bool:
    if hugging_face.is_streaming(source):
        return True
    torch_data = sys.modules.get("torch.utils.data")
    if not (torch_data and isinstance(source, torch_data.IterableDataset)):
        return False
    # Every torch dataset inherits a `__getitem__` that raises.
    return type(source).__getitem__ is torch_data.Dataset.__getitem__ or not hasattr(
        source, "__len__"
    )
