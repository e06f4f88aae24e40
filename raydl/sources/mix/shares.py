"""Decides which source each row of a mix comes from, as a pure function of the row's number."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.randomness import derive, key


class _Split(NamedTuple):
    """Of the first `n` rows that reach it, `floor(n * share + phase)` go to the lighter side.

    A side is another split, or the number of a source.
    """

    lighter: _Split | int
    heavier: _Split | int
    share: float
    phase: float


class Shares:
    """The schedule of one lane: a Huffman tree of the weights, off by less than a row a level.

    The lanes' phases are evenly spaced, so their roundings cancel within each global batch.
    """

    def __init__(self, weights: Sequence[float], lane: int, lanes: int) -> None:
        nodes: list[_Split | int] = list(range(len(weights)))
        heap = sorted((weight, number) for number, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            less, lighter = heapq.heappop(heap)
            more, heavier = heapq.heappop(heap)
            heapq.heappush(heap, (less + more, len(nodes)))
            turns = np.argsort(derive(key("phase", len(nodes)), np.arange(lanes)))
            phase = (int(turns[lane]) + 0.5) / lanes
            nodes.append(_Split(nodes[lighter], nodes[heavier], less / (less + more), phase))
        self._root = nodes[heap[0][1]] if heap else 0
        self._source_count = len(weights)

    def places(self, start: int, count: int) -> list[np.ndarray]:
        """Returns for each source which of the `count` rows from `start` on are its own."""
        found = [np.empty(0, np.int64)] * self._source_count
        pending = [(self._root, start, np.arange(count))]
        while pending:
            node, rows_before, places = pending.pop()
            if isinstance(node, int):
                found[node] = places
                continue
            reached = np.arange(rows_before, rows_before + len(places) + 1)
            sent_to_lighter = (reached * node.share + node.phase).astype(np.int64)
            is_lighter = np.diff(sent_to_lighter) > 0
            lighter_before = int(sent_to_lighter[0])
            pending.append((node.lighter, lighter_before, places[is_lighter]))
            pending.append((node.heavier, rows_before - lighter_before, places[~is_lighter]))
        return found
