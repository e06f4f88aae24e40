"""The channel that carries a reader's arrays to its consumer, and its three back ends."""
