"""Collators join the samples of a rank's slice into a batch."""

from raydl.batching.results import PaddedBatch, RaggedBatch
from raydl.collate.base import Collator
from raydl.collate.images import Images
from raydl.collate.list import List
from raydl.collate.padded import Padded
from raydl.collate.ragged import Ragged

__all__ = ["Collator", "Images", "List", "Padded", "PaddedBatch", "Ragged", "RaggedBatch"]
