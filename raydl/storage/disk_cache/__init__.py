"""Remote bytes on a node's disk, shared by its readers and by later jobs."""

from raydl.storage.disk_cache.cache import DiskCache

__all__ = ["DiskCache"]
