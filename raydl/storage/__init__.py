"""Paths to bytes: listing and reading files, wherever they are."""
