"""What samples of several sources need to share a batch: their source's number, and one dtype."""

from collections.abc import Sequence

import numpy as np

from raydl.core import exact, schema
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.failure import Failure
from raydl.core.schema import Schema
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, DataError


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


def common_dtypes(schemas: Sequence[Schema | None]) -> dict[str, str]:
    """Of the fields whose dtypes differ. Otherwise a batch's would depend on the rank's slice."""
    found: dict[str, set[str]] = {}
    for fields in schemas:
        for name, leaf in fields.items() if isinstance(fields, dict) else ():
            # An empty list shows no type, and NumPy has no bfloat16.
            if isinstance(leaf, schema.Array) and 0 not in leaf.shape and leaf.dtype != "bfloat16":
                found.setdefault(name, set()).add(leaf.dtype)
    return {
        name: exact.common_dtype([np.empty(0, dtype) for dtype in dtypes]).name
        for name, dtypes in found.items()
        if len(dtypes) > 1
    }


def with_dtypes(samples: Columns, dtypes: dict[str, str]) -> Columns:
    def of_fields(fields: Tree) -> Tree:
        if not isinstance(fields, dict):
            return fields
        return fields | {
            name: _cast(fields[name], name, dtypes[name]) for name in dtypes & fields.keys()
        }

    if not dtypes:
        return samples
    if isinstance(samples.fields, PerSample):
        return Columns.of_rows(list(map(of_fields, samples.rows())))
    return Columns(of_fields(samples.fields), len(samples))


def _cast(value: Tree, name: str, dtype: str) -> Tree:
    if isinstance(value, Jagged):
        return Jagged(_cast(value.values, name, dtype), value.offsets)
    if isinstance(value, PerSample):
        return PerSample([_cast(each, name, dtype) for each in value.values])
    try:
        return value if value is None else schema.cast(value, dtype, is_exact=True)
    except ValueError as error:
        raise DataError(f"The sources' field {name!r} has no common type: {error}.") from None
