"""The hand-over to Ray Train, and what a shard asks of its worker."""
