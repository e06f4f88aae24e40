"""`RayDataset` reads a Ray dataset, either materialized or as a stream."""
