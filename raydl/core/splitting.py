"""Divides a source's indices at random, in given proportions."""

import numpy as np

from raydl.core import arguments
from raydl.core.labels import group
from raydl.core.permutation import permute
from raydl.core.randomness import key
from raydl.errors import ArgumentError


def split_indices(size: int, fractions: object, labels: object, seed: int) -> list[np.ndarray]:
    shares = np.array(
        [arguments.number("A fraction", f) for f in arguments.vector("fractions", fractions)]
    )
    if not shares.size or shares.min() < 0 or abs(shares.sum() - 1) > 1e-6:
        raise ArgumentError(
            f"fractions must be positive and add up to 1, such as [0.9, 0.1]; got {fractions}."
        )
    shuffled = permute(np.arange(size), size, key("split", arguments.integer("seed", seed, None)))
    class_sizes = np.array([size])
    if labels is not None:
        by_class = group("stratify", _checked_labels(labels, size)[shuffled])
        shuffled, class_sizes = shuffled[by_class.members], by_class.sizes

    parts = []
    for number, share in enumerate(shares):
        # Rounding running totals keeps the part's size exact, however small the classes are.
        remaining = shares[number:].sum()
        totals = np.floor(np.cumsum(class_sizes) * (share / remaining if remaining else 0) + 0.5)
        counts = np.diff(totals.astype(np.int64), prepend=0)
        starts = np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
        taken = np.arange(len(shuffled)) - starts < np.repeat(counts, class_sizes)
        parts.append(np.sort(shuffled[taken]))
        shuffled, class_sizes = shuffled[~taken], class_sizes - counts
    return parts


def split_episodes(
    episodes: np.ndarray, fractions: object, labels: object, seed: int
) -> list[np.ndarray]:
    """Divides whole episodes, given that of each sample. The fractions count episodes."""
    numbers, firsts = np.unique(episodes, return_index=True)
    if labels is not None:
        labels = _checked_labels(labels, len(episodes))[firsts]
    parts = split_indices(len(numbers), fractions, labels, seed)
    for share, part in zip(arguments.vector("fractions", fractions), parts, strict=True):
        if share and not len(part):
            raise ArgumentError(
                f"split keeps each episode whole, and {share:g} of {len(numbers):,} is none. To "
                "divide one long series, take the early and the late rows with subset(), and give "
                "each to Windows."
            )
    return [np.flatnonzero(np.isin(episodes, numbers[part])) for part in parts]


def _checked_labels(labels: object, size: int) -> np.ndarray:
    checked = arguments.vector("stratify", labels)
    if len(checked) != size:
        raise ArgumentError(f"stratify has {len(checked)} labels for {size} samples.")
    return checked
