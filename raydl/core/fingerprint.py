"""Short, stable descriptions of whatever decides the order of a run."""

import hashlib
from typing import Any

import numpy as np

_LONGEST_SHOWN = 80


def digest(*arrays: np.ndarray) -> str:
    state = hashlib.blake2b(digest_size=6)
    for array in arrays:
        state.update(f"{array.dtype.name} {array.size} ".encode())
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()


def of_text(text: str) -> str:
    return digest(np.frombuffer(text.encode(), np.uint8))


def shorten(text: str, longest: int = _LONGEST_SHOWN) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest - 16]}...#{of_text(text)}"


def of_call(name: str, parameters: dict[str, Any]) -> str:
    """Like the call that built an object, with each array as its length and digest."""
    shown = (
        f"{key}=<{len(value)} #{digest(value)}>"
        if isinstance(value, np.ndarray)
        else f"{key}={value}"
        for key, value in parameters.items()
        if value is not None
    )
    return f"{name}({', '.join(shown)})"


def of_object(value: object, length: int | None = None, name: str | None = None) -> str:
    """A user's object is known by its class, its length, and any `fingerprint` that it has."""
    own = getattr(value, "fingerprint", None)
    own = own() if callable(own) else own
    stated = None if own is None else shorten(str(own))
    return of_call(name or type(value).__name__, {"length": length, "fingerprint": stated})
