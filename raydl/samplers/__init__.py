"""Samplers choose the indices of each global batch."""

from raydl.order.schedule import Epoch
from raydl.samplers.balanced import Balanced
from raydl.samplers.base import Sampler
from raydl.samplers.blocks import Blocks
from raydl.samplers.bucketed import Bucketed
from raydl.samplers.cycle import Cycle
from raydl.samplers.domains import Domains
from raydl.samplers.grouped import Grouped
from raydl.samplers.repeated import Repeated
from raydl.samplers.sequences import Sequences
from raydl.samplers.sequential import Sequential
from raydl.samplers.shuffled import Shuffled
from raydl.samplers.subset import Subset
from raydl.samplers.weighted import Weighted

__all__ = [
    "Balanced",
    "Blocks",
    "Bucketed",
    "Cycle",
    "Domains",
    "Epoch",
    "Grouped",
    "Repeated",
    "Sampler",
    "Sequences",
    "Sequential",
    "Shuffled",
    "Subset",
    "Weighted",
]
