"""Where the work runs: the coordinator, the reader actors, and the way to the consumer."""
