"""Sources turn an index into a raw sample."""

from raydl.sources.base import Source
from raydl.sources.function import Function
from raydl.sources.image_folder import ImageFolder

__all__ = ["Function", "ImageFolder", "Source"]
