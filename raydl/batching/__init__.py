"""Columns to batches: collation in the reader, then tensors in the consumer."""
