"""Adds the field `domain` to samples of several sources: the number of the source."""

import numpy as np

from raydl.core.columns import Columns, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Tree
from raydl.errors import ArgumentError


def with_domain(samples: Columns, domain: int, is_nested: bool, owner: str) -> Columns:
    """Where the source `is_nested`, the new number replaces its own."""
    if isinstance(samples.fields, PerSample):
        rows = samples.rows()
        return Columns.of_rows([add_domain(r, domain, domain, is_nested, owner) for r in rows])
    numbers = np.full(len(samples), domain)
    return Columns(add_domain(samples.fields, numbers, domain, is_nested, owner), len(samples))


def add_domain(sample: Tree, value: object, domain: int, is_nested: bool, owner: str) -> Tree:
    if isinstance(sample, Failure):
        return sample
    if isinstance(sample, tuple):
        return (*sample[: -1 if is_nested else None], value)
    if "domain" in sample and not is_nested:
        raise ArgumentError(f"{owner} adds the field 'domain', but source {domain} has one.")
    return {**sample, "domain": value}
