"""Bytes to columns. A format's module serves both random and sequential reading."""
