"""Checks the arguments that `Stream` and `Preprocess` share, and describes them for a state."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from raydl.core import arguments
from raydl.errors import ArgumentTypeError
from raydl.sources.preprocess.transforms import Transforms
from raydl.streams.stages.functions import Function, batched
from raydl.transforms.base import Transform

OneFunction: TypeAlias = Callable[[Any], object] | batched | Transform
FunctionsArgument: TypeAlias = OneFunction | Sequence[OneFunction]


def as_functions(given: FunctionsArgument, label: str) -> tuple[Function, ...]:
    """Neighbouring transforms become one function, so that their image operations are fused."""
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    functions: list[Function] = []
    for are_transforms, neighbours in itertools.groupby(listed, _is_transform):
        if are_transforms:
            functions.append(Transforms(list(neighbours), label))
            continue
        for function in neighbours:
            if not callable(function):
                raise ArgumentTypeError(f"{label} must hold functions, not {function!r}.")
            functions.append(function)
    return tuple(functions)


def as_shuffle_buffer(given: int) -> int:
    if isinstance(given, bool):
        raise ArgumentTypeError("shuffle_buffer counts rows, such as 100_000, or 0 for none.")
    return arguments.integer("shuffle_buffer", given)


def settings_of(functions: Sequence[Function], parse: object = None) -> dict[str, object]:
    """Returns what a fingerprint holds of the functions, and of a user's format if there is one."""
    marked: list[Any] = [each for each in (*functions, parse) if hasattr(each, "fingerprint")]
    group_sizes = [each.rows for each in functions if isinstance(each, batched) and each.rows]
    return {
        "preprocess": len(functions),
        "fingerprint": " ".join(str(each.fingerprint) for each in marked) or None,
        "rows": group_sizes or None,
    }


def batched_fingerprints(functions: Sequence[Function]) -> list[object]:
    """Released fingerprints lack those of `batched` functions, so the probe of rows holds them."""
    own = [each.fn for each in functions if isinstance(each, batched)]
    return [str(getattr(function, "fingerprint", "")) for function in own]


def _is_transform(value: object) -> bool:
    is_a_class = isinstance(value, type) and issubclass(value, Transform)  # It gets its own error.
    return is_a_class or isinstance(value, Transform)
