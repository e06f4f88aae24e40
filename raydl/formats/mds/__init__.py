"""The shards of Mosaic Streaming (MDS)."""
