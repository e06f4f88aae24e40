"""A shard's readers: in this process, in Ray actors or in child processes, on a CPU or GPU."""
