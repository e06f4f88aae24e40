"""Bin packing decides which pieces of documents share a row."""

import numpy as np


def fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Returns each piece's row. A row takes the longest piece left, and those that fill it best.

    Best-fit-decreasing would leave a tenth empty where all pieces are about as long.
    """
    sizes = lengths.tolist()
    left = np.argsort(-lengths, kind="stable").tolist()
    row_of_piece = np.empty(len(lengths), np.int64)
    row = 0
    while left:
        longest = left.pop(0)
        row_of_piece[longest] = row
        for place in _fullest(sizes, left, room - sizes[longest]):
            row_of_piece[left.pop(place)] = row
        row += 1
    return row_of_piece


def _fullest(sizes: list[int], left: list[int], room: int) -> list[int]:
    """Solves subset sum. Returns the places in `left` that fill `room` best, the last first."""
    sums = 1  # Bit `n` is set if some of the pieces so far add up to `n`.
    up_to_room = (2 << room) - 1
    tried = []
    for place, piece in enumerate(left):
        if sums >> room:  # The row can be filled exactly.
            break
        if sizes[piece] <= room:
            tried.append((place, sums))
            sums |= (sums << sizes[piece]) & up_to_room

    total = sums.bit_length() - 1
    chosen = []
    for place, sums_without in reversed(tried):
        is_needed = not (sums_without >> total) & 1
        if is_needed:
            chosen.append(place)
            total -= sizes[left[place]]
    return chosen
