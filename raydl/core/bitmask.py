"""Writes a mask of booleans as short text, for saved states. Any further value counts as false."""

import numpy as np

EMPTY = np.zeros(0, bool)


def trimmed(mask: np.ndarray) -> np.ndarray:
    """Returns the mask up to its last true value."""
    return np.trim_zeros(mask, "b")


def leading(mask: np.ndarray) -> int:
    """Counts the true values at its start."""
    return len(mask) if mask.all() else int(mask.argmin())


def to_text(mask: np.ndarray) -> str:
    return np.packbits(trimmed(mask)).tobytes().hex()


def from_text(text: str) -> np.ndarray:
    return trimmed(np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8)).astype(bool))
