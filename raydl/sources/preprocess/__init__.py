"""`Preprocess` runs a user's functions on any source, as `Stream` does on files."""
