"""A shard as a Ray Data iterator, and a loader as a Ray dataset."""
