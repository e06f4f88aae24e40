"""Samplers choose the indices of each global batch."""

from raydl.samplers.base import Epoch, Sampler
from raydl.samplers.sequential import Sequential
from raydl.samplers.shuffled import Shuffled

__all__ = ["Epoch", "Sampler", "Sequential", "Shuffled"]
