"""A shard's readers: in this process, or as actors on the CPU or a GPU."""
