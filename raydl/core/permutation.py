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


def permute(
    positions: object, size: object, key: object, which: np.ndarray | None = None
) -> np.ndarray:
    """What stands at `positions` in the shuffle of `range(size)` that `key` names.

    `size` and `key` are scalars, or arrays with a value for each position. With `which`, they have
    a value for each of several shuffles, and `which` numbers the shuffle of each position.
    """
    values = np.asarray(positions).astype(np.uint64)
    sizes, keys = np.asarray(size).astype(np.uint64), np.asarray(key, np.uint64)
    if which is None and sizes.size == keys.size == 1:
        which = np.broadcast_to(0, values.shape)
    if which is not None:
        sizes, keys = np.broadcast_arrays(sizes.ravel(), keys.ravel())
        if sizes.min() > _SMALL and 4 * len(sizes) * np.sqrt(sizes.max()) < len(values):
            return _permute_by_tables(values.view(np.int64), sizes, keys, which)
        sizes, keys = sizes[which], keys[which]
    sizes, keys = np.broadcast_to(sizes, values.shape), np.broadcast_to(keys, values.shape)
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
    height, width = _grid(sizes)
    row, column = np.divmod(values, width)
    for round_key in _ROUND_KEYS[:rounds]:
        column += _shift(row, round_key, keys, width)
        np.minimum(column, column - width, out=column)  # Modulo, as the difference wraps around.
        row, column, height, width = column, row, width, height
    return row * width + column


def _permute_by_tables(
    values: np.ndarray, sizes: np.ndarray, keys: np.ndarray, which: np.ndarray
) -> np.ndarray:
    """The same where positions outnumber the grids' rows, each of which is then hashed once.

    Every shuffle has a stretch of each table, and a coordinate includes the start of that stretch.
    """
    heights, widths = _grid(sizes)
    cells = np.arange(2 * int(widths.max()), dtype=np.uint64)
    starts = np.arange(len(sizes), dtype=np.uint64)[:, None] * np.uint64(len(cells))
    sides = widths[:, None], heights[:, None]
    modulos = [(starts + cells % side).view(np.int64).ravel() for side in sides]
    shifts = [
        _shift(np.tile(cells, (len(sizes), 1)), round_key, keys[:, None], sides[number % 2])
        for number, round_key in enumerate(_ROUND_KEYS[:_ROUNDS])
    ]
    for at in range(0, len(values), _AT_ONCE):
        some = slice(at, at + _AT_ONCE)
        start, width = which[some] * len(cells), widths.view(np.int64).take(which[some])
        row, column = np.divmod(values[some], width)
        row += start
        column += start
        for number, shift in enumerate(shifts):
            column += shift.view(np.int64).take(row, mode="wrap")  # The quickest mode.
            row, column = modulos[number % 2].take(column, mode="wrap"), row
        values[some] = (row - start) * width + (column - start)
    beyond = np.flatnonzero(values >= int(sizes.min()))
    if (outside := beyond[values[beyond] >= sizes.view(np.int64)[which[beyond]]]).size:
        values[outside] = permute(values[outside], sizes, keys, which[outside])
    return values


def _grid(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    width = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    return (sizes + width - np.uint64(1)) // width, width


def _shift(
    row: np.ndarray, round_key: np.uint64, keys: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """How far a round moves each row, below `width`."""
    shift = row + round_key
    shift ^= keys
    shift *= _SPREAD
    for _ in range(2):
        shift ^= shift >> _HALF
        shift *= _SPREAD
    shift >>= _HALF
    shift *= width
    shift >>= _HALF
    return shift
