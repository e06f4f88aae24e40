"""A lane of files is a chain of stages: `Files`, perhaps `Pieces`, `Preprocess`, then `Shuffle`."""
