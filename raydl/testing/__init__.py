"""Checks for your own sources, samplers, stages and transforms."""

from raydl.testing.comparisons import check

__all__ = ["check"]
