"""Tells whether two processes' loaders would make the same batches.

A state's fingerprint leaves out the transforms and the user's code. But replicas may differ in just
those, as when a pipeline's first stage keeps the inputs and its last one the labels.
"""

import dataclasses
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from raydl.core import holdings
from raydl.core.schema import is_tensor
from raydl.runtime.spec import ShardSpec

_LARGEST_HASHED = 64 << 20  # Bytes. A larger array may be a mapped file.
_VALUES_COMPARED = 4096  # Of a long list or a larger array, evenly spread.
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def digest_of(spec: ShardSpec) -> int:
    """Returns a number that is the same in processes that have built the same loader."""
    pipeline = spec.pipeline
    order = spec.order
    settings = [getattr(pipeline, field.name) for field in dataclasses.fields(pipeline)]
    parts = [pipeline.collation, *pipeline.chain.everything]
    holders = [
        order.describe_run(order.batch_size),
        order.probes.digests,
        order.excluded,
        spec.micro_batching,
        *settings,
        *map(holdings.attributes_of, parts),
        *pipeline.user_objects(),
    ]
    state = xxhash.xxh3_64()
    for holder in holders:
        for route, value in holdings.walk(holder, holdings.is_plain):
            state.update(ascii((route[-1:] and _shown(route[-1].name), _shown(value))).encode())
    return state.intdigest()


def _shown(value: Any) -> object:
    """Describes a value, without what `holdings.walk` goes on to."""
    if holdings.is_plain(value):
        return value
    if isinstance(value, types.FunctionType):
        return value.__qualname__, list(_code_of(value.__code__))
    if isinstance(value, type | types.BuiltinFunctionType | types.ModuleType):
        return value.__name__
    if isinstance(value, set | frozenset):
        return sorted(ascii(_shown(each)) for each in value)
    if isinstance(value, np.ndarray) or is_tensor(value):
        return _of_array(value)
    if holdings.holds_data(value):
        items = list(value.items()) if isinstance(value, dict) else value
        return len(items), list(map(_shown, _some_of(items)))
    is_closed = holdings.package_of(value) in ("raydl", "pathlib")
    if is_closed or not (holdings.attributes_of(value) or isinstance(value, dict | list | tuple)):
        return _ADDRESS.sub("", repr(value))
    return type(value).__name__


def _of_array(array: Any) -> object:
    try:
        values = array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()
    except (TypeError, RuntimeError):  # A tensor that NumPy cannot hold.
        return repr(array)
    if values.dtype.hasobject or values.nbytes > _LARGEST_HASHED:
        return values.shape, list(map(_shown, _some_of(values.flat).tolist()))
    return values.shape, str(values.dtype), xxhash.xxh3_64_intdigest(values.tobytes())


def _some_of(values: Any) -> Any:
    return values[:: len(values) // _VALUES_COMPARED + 1]


def _code_of(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_of(constant)
        else:
            yield _shown(constant)
