"""Bin packing: which pieces share a row."""

import numpy as np


def fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Each piece's row. A row takes the longest piece left, and the others that fill it best.

    Best-fit-decreasing would leave a tenth empty where all pieces are about as long.
    """
    sizes, rows, count = lengths.tolist(), np.empty(len(lengths), np.int64), 0
    left = np.argsort(-lengths, kind="stable").tolist()
    while left:
        longest = left.pop(0)
        rows[longest] = count
        for place in _fullest(sizes, left, room - sizes[longest]):
            rows[left.pop(place)] = count
        count += 1
    return rows


def _fullest(sizes: list[int], left: list[int], room: int) -> list[int]:
    """Places in `left`, last first. Bit `n` of `sums` is set if some pieces add up to `n`."""
    sums, within, steps = 1, (2 << room) - 1, []
    for place, piece in enumerate(left):
        if sums >> room:
            break
        if sizes[piece] <= room:
            steps.append((place, sums))
            sums |= (sums << sizes[piece]) & within
    total, chosen = sums.bit_length() - 1, []
    for place, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(place)
            total -= sizes[left[place]]
    return chosen
