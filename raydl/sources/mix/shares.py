"""Which source each row of a mix comes from. Pure functions of the row's number."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.randomness import derive, key


class _Split(NamedTuple):
    """Of the first `n` rows that reach it, `floor(n * share + phase)` go to the lighter side."""

    lighter: "_Split | int"
    heavier: "_Split | int"
    share: float
    phase: float


class Shares:
    """A Huffman tree of the weights, which rounds less than a row at each level.

    The lanes' phases are evenly spaced, so their roundings cancel within each global batch.
    """

    def __init__(self, weights: Sequence[float], lane: int, lanes: int) -> None:
        nodes: list[_Split | int] = list(range(len(weights)))
        heap = sorted((weight, number) for number, weight in enumerate(weights))
        while len(heap) > 1:
            (less, lighter), (more, heavier) = heapq.heappop(heap), heapq.heappop(heap)
            turn = int(np.argsort(derive(key("phase", len(nodes)), np.arange(lanes)))[lane])
            heapq.heappush(heap, (less + more, len(nodes)))
            share, phase = less / (less + more), (turn + 0.5) / lanes
            nodes.append(_Split(nodes[lighter], nodes[heavier], share, phase))
        self._root, self._sources = nodes[-1], len(weights)

    def places(self, start: int, count: int) -> list[np.ndarray]:
        """For each source, which of the `count` rows from `start` on are its own."""
        found = [np.empty(0, np.int64)] * self._sources
        pending = [(self._root, start, np.arange(count))]
        while pending:
            node, before, places = pending.pop()
            if isinstance(node, int):
                found[node] = places
                continue
            reached = np.arange(before, before + len(places) + 1)
            sent = (reached * node.share + node.phase).astype(np.int64)
            is_lighter = np.diff(sent) > 0
            pending.append((node.lighter, int(sent[0]), places[is_lighter]))
            pending.append((node.heavier, before - int(sent[0]), places[~is_lighter]))
        return found
