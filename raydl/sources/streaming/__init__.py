"""Files that are read from start to end, in lanes."""
