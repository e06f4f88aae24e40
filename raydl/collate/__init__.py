"""Collators join the samples of a rank's slice into a batch."""

from raydl.batching.results import PaddedBatch, RaggedBatch
from raydl.collate.base import Collator
from raydl.collate.flattened import Flattened
from raydl.collate.images import Images
from raydl.collate.list import List
from raydl.collate.padded import Padded
from raydl.collate.padded_inputs import PaddedInputs
from raydl.collate.ragged import Ragged

__all__ = [
    "Collator",
    "Flattened",
    "Images",
    "List",
    "Padded",
    "PaddedBatch",
    "PaddedInputs",
    "Ragged",
    "RaggedBatch",
]
