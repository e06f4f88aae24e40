"""Collators join the samples of a rank's slice into a batch."""

from raydl.collate.images import Images
from raydl.collate.list import List
from raydl.collate.padded import Padded
from raydl.collate.ragged import Ragged

__all__ = ["Images", "List", "Padded", "Ragged"]
