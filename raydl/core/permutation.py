"""Shuffles that are evaluated at any position, in constant memory."""

from typing import Any

import numpy as np

from raydl.core.randomness import derive

# A round adds few bits of randomness to a tiny grid, so small sizes take more of them.
_SMALL = 256
_ROUNDS_IF_SMALL = 24
_ROUNDS = 8
_AT_ONCE = 8192  # Keeps the temporaries in the CPU's cache.
_ROUND_KEYS = derive(0, np.arange(_ROUNDS_IF_SMALL))
_HALF = np.uint64(32)
_SPREAD = np.uint64(0xD6E8FEB86659FD93)


def permute(positions: object, size: object, key: object) -> np.ndarray:
    """What stands at `positions` in the shuffle of `range(size)` that `key` names.

    `size` and `key` are scalars, or arrays with a value for each position.
    """
    values = np.asarray(positions).astype(np.uint64)
    sizes = np.broadcast_to(np.asarray(size).astype(np.uint64), values.shape)
    keys = np.broadcast_to(np.asarray(key, np.uint64), values.shape)
    for start in range(0, len(values), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        small = sizes[some] <= _SMALL
        for chosen, rounds in ((small, _ROUNDS_IF_SMALL), (~small, _ROUNDS)):
            if chosen.all():
                values[some] = _feistel(values[some], sizes[some], keys[some], rounds)
            elif chosen.any():
                at = start + np.flatnonzero(chosen)
                values[at] = _feistel(values[at], sizes[at], keys[at], rounds)
    # The grid has a few more cells than `size`. Whatever lands in one moves on again.
    if (outside := np.flatnonzero(values >= sizes)).size:
        values[outside] = permute(values[outside], sizes[outside], keys[outside])
    return values.astype(np.int64)


def cycle(draws: np.ndarray, size: Any, key: Any) -> np.ndarray:
    """These draws of endless passes over `range(size)`. Without a key, no pass is shuffled."""
    passes, positions = np.divmod(draws, size)
    return positions if key is None else permute(positions, size, derive(key, passes))


def _feistel(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray, rounds: int) -> np.ndarray:
    """Permute a near-square grid by shifting rows and columns in turn, each by its own hash."""
    width = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    height = (sizes + width - np.uint64(1)) // width
    row, column = np.divmod(values, width)
    for round_key in _ROUND_KEYS[:rounds]:
        shift = row + round_key
        shift ^= keys
        shift *= _SPREAD
        for _ in range(2):
            shift ^= shift >> _HALF
            shift *= _SPREAD
        shift >>= _HALF
        shift *= width
        shift >>= _HALF
        column += shift
        np.minimum(column, column - width, out=column)  # Modulo, as the difference wraps around.
        row, column, height, width = column, row, width, height
    return row * width + column
