"""Fits a sampler to a source."""

from typing import Any

from raydl.errors import ArgumentError, warn
from raydl.samplers.base import Sampler
from raydl.samplers.blocks import Blocks
from raydl.samplers.foreign import as_sampler
from raydl.samplers.sequential import Sequential
from raydl.samplers.shuffled import Shuffled
from raydl.sources.base import Source
from raydl.storage.context import CHUNK_BYTES_KEPT


def sampler_for(source: Source, given: Any, batch_size: int) -> Sampler:
    if not len(source):
        raise ArgumentError(f"The source has no samples: {source!r}.")
    default = Blocks if source._is_chunked else Shuffled
    sampler = default() if given is None else as_sampler(given)
    if isinstance(sampler, Blocks):
        return sampler._bind(source._chunks(), batch_size)
    sampler._check(len(source), batch_size)
    if source._decoded_bytes > CHUNK_BYTES_KEPT and not isinstance(sampler, Sequential):
        warn(
            f"{sampler!r} may draw from anywhere in {source._decoded_bytes / 1e9:.1f} GB of row "
            "groups, more than a reader keeps, so each batch may read many of them again. "
            "samplers.Blocks() reads each once; tar and TFRecord files suit any sampler."
        )
    return sampler
