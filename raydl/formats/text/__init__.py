"""Formats with a record on each line: plain text and JSON Lines."""
