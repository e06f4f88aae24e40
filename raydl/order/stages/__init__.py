"""A lane of a stream is a chain of stages: `Files`, then `Preprocess`, then `Shuffle`."""
