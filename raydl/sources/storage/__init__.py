"""Listing and reading files, wherever they are."""
