"""Lanes that divide the rows of the same files parse each block once, if one reader has them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from weakref import WeakValueDictionary

from raydl.formats.base import LazyBlock, Parsed

BYTES_KEPT = 32 << 20
_BYTES_A_ROW_OBJECT = 300
_BYTES_A_BLOCK_OBJECT = 4096

OpenAt = Callable[[int], Iterator[LazyBlock]]  # Yields the blocks from the one with this number on.


@dataclass(eq=False)
class _OpenFile:
    blocks: Iterator[LazyBlock]
    next_block: int


class SharedBlocks:
    """Keeps one source's latest blocks. A lane that falls behind them opens the file for itself."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[Parsed | None, int]] = OrderedDict()
        self._bytes = 0
        # By the block that each would give next. The lanes that have used it keep it alive.
        self._open: WeakValueDictionary[Hashable, _OpenFile] = WeakValueDictionary()

    def blocks(self, name: Hashable, open_at: OpenAt, start: int) -> Iterator[Parsed]:
        """Yields the blocks of the named stretch of a file. Nobody may change them."""
        own: _OpenFile | None = None
        number = start
        while True:
            if (name, number) not in self._kept:
                own = self._open.get((name, number)) or own
                if own is None or not 0 <= own.next_block <= number:
                    own = _OpenFile(open_at(number), number)
                self._keep((name, number), self._parse(name, own, number))
            self._kept.move_to_end((name, number))
            parsed, _ = self._kept[name, number]
            if parsed is None:
                return
            yield parsed
            number += 1

    def _parse(self, name: Hashable, opened: _OpenFile, number: int) -> Parsed | None:
        skipped = number - opened.next_block
        if self._open.get((name, opened.next_block)) is opened:
            del self._open[name, opened.next_block]
        opened.next_block = -1  # An iterator that has raised is dead.
        for _ in range(skipped):
            next(opened.blocks, None)
        parse = next(opened.blocks, None)
        parsed = parse() if parse else None
        opened.next_block = number + 1
        self._open[name, number + 1] = opened
        return parsed

    def _keep(self, name: Hashable, parsed: Parsed | None) -> None:
        size = _BYTES_A_BLOCK_OBJECT
        if parsed:
            size += parsed.rough_size()
        if parsed and isinstance(parsed.rows, list):
            size += _BYTES_A_ROW_OBJECT * len(parsed.rows)
        while self._kept and self._bytes + size > BYTES_KEPT:
            _, (_, freed) = self._kept.popitem(last=False)
            self._bytes -= freed
        self._kept[name] = (parsed, size)
        self._bytes += size
