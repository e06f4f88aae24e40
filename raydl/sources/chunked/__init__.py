"""The interface on which a file format becomes a source."""
