from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint, notebook, schema
from raydl.core.columns import Samples, as_rows
from raydl.core.failure import Failure, is_transient
from raydl.core.randomness import derive, key
from raydl.core.tree import Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentError, ArgumentTypeError, RaydlError, SampleError, describe
from raydl.formats import registry as formats
from raydl.formats.archive import MAX_RECORD_BYTES
from raydl.formats.blocks import Options
from raydl.order.lanes import default_lanes
from raydl.order.preprocess import check_functions, run_functions
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import list_files
from raydl.storage.retries import RetryPolicy

_ROW_BITS = 40  # A row's origin is its file's number and its own, in one integer.
_BLOCKS_FOR_AN_EXAMPLE = 4


class Observer:
    """Hears of the rows that are read. This one lets bad ones pass."""

    watch: Callable[[int | None], None] | None = None

    def scanned(self, count: int, bad: list[SampleError]) -> None:
        pass


class Stream:
    """Files of unknown length, read from start to end, shuffled, filtered, and exactly resumable.

    Args:
        shuffle_buffer: Rows that are shuffled together, over all lanes. 0 keeps their order.
        format: "parquet", "tfrecord", "tar", "jsonl" or "csv"; by default the file names tell. Or
            a function of a binary file that yields row dicts or Arrow batches.
        columns: Names, or a dict from name to Arrow type.
        preprocess: Functions of a row dict that return it, or `None` to drop it. See `batched`.
        repeat: Whether to go on forever, in a new order on every pass.
        overlap: For small data with `repeat`: every lane reads all files, in its own order.
        lanes: How many lanes share the batch. Ranks beyond this number read the same files.
        max_record_bytes: A larger record or line is an error, and is not read.

    Example:
        sources.Stream("s3://bucket/logs/*.jsonl", shuffle_buffer=100_000, repeat=True)
    """

    def __init__(
        self,
        paths: Any,
        *,
        shuffle_buffer: int,
        format: str | Callable[[Any], Any] | None = None,
        columns: Any = None,
        preprocess: Sequence[Callable[[Any], Any]] | Callable[[Any], Any] = (),
        repeat: bool = False,
        overlap: bool = False,
        lanes: int | None = None,
        filesystem: Any = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        if isinstance(shuffle_buffer, bool):
            raise ArgumentTypeError("shuffle_buffer counts rows, such as 100_000, or 0 for none.")
        self._buffer = arguments.integer("shuffle_buffer", shuffle_buffer)
        self._functions = check_functions(preprocess)
        self._repeat = arguments.flag("repeat", repeat)
        self._overlap = arguments.flag("overlap", overlap)
        if overlap and not repeat:
            raise ArgumentError(
                "overlap=True delivers rows several times, so it needs repeat=True."
            )
        self._lanes = arguments.optional_integer("lanes", lanes, 1)
        limit = arguments.integer("max_record_bytes", max_record_bytes, 1)

        if not callable(format):
            arguments.choice("format", format, (None, *formats.NAMES))
        known = formats.NAMES.values() if format is None else [formats.NAMES.get(format, ".")]  # type: ignore[arg-type]
        self._files, _ = list_files(paths, filesystem, "|".join(known))
        self._format = format or formats.guess(self._files[0])
        for number in range(len(self._files) if format is None else 0):
            if formats.guess(self._files[number]) != self._format:
                raise ArgumentError(
                    f"{self._files[0]} and {self._files[number]} differ in format. Set format=."
                )
        with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
            first = self._files[int(np.argmax(self._files.sizes > 0))]
            columns = formats.prepare_columns(self._format, columns, first, fetcher, limit)
        self._options = Options(columns, limit)

    def __repr__(self) -> str:
        return f"Stream({self._files}, shuffle_buffer={self._buffer}, repeat={self._repeat})"

    def _repr_html_(self) -> str:
        return notebook.as_html(repr(self), self._facts())

    def _facts(self) -> dict[str, Any]:
        size = int(self._files.sizes.sum())
        return {"files": len(self._files), "bytes": size, "schema": schema.listed(self._schema())}

    def _lane_count(self, batch_size: int) -> int:
        sizes = self._files.sizes
        lanes = self._lanes or default_lanes(batch_size, 256 if self._overlap else len(sizes))
        while not (self._lanes or self._overlap) and sizes.max() * lanes > max(sizes.sum(), 1):
            lanes //= 2
        if lanes > batch_size:
            raise ArgumentError(f"{lanes} lanes cannot share a batch of {batch_size}.")
        if self._repeat and not self._overlap and lanes > len(sizes):
            raise ArgumentError(
                f"{len(sizes)} files leave some of {lanes} lanes with nothing to repeat. Use fewer "
                "lanes, or overlap=True."
            )
        return lanes

    def _deal(self, widths: list[int], run: int) -> list[list[int]]:
        """Each lane's files for one pass: the largest go first, each to the least loaded lane."""
        count, shuffled = len(self._files), self._buffer or self._repeat

        def order(size: int, *name: int | str) -> np.ndarray:
            return (
                np.argsort(derive(key(run, *name), np.arange(size)))
                if shuffled
                else np.arange(size)
            )

        if self._overlap:
            return [order(count, "overlap", lane).tolist() for lane in range(len(widths))]
        sizes = self._files.sizes + 1
        # Files within a factor of two count as equal, so that they meet in new company.
        files = order(count, "deal")
        files = files[np.argsort(-np.frexp(sizes[files])[1], kind="stable")]
        loads = [(0.0, tie, lane) for tie, lane in enumerate(order(len(widths), "lanes").tolist())]
        owners = np.empty(count, np.int64)
        for file, size in zip(files.tolist(), sizes[files].tolist(), strict=True):
            load, tie, lane = loads[0]
            heapq.heapreplace(loads, (load + size / widths[lane], tie, lane))
            owners[file] = lane
        played = order(count, "play")
        return [played[owners[played] == lane].tolist() for lane in range(len(widths))]

    def _survivors(
        self,
        file: int,
        start: int,
        run: int,
        fetcher: Fetcher,
        observer: Observer,
    ) -> Iterator[tuple[int, Samples, np.ndarray]]:
        """From block `start` on: each block's number, its surviving rows, and their origins."""
        base, name = file << _ROW_BITS, str(self._files[file])
        blocks = None

        def next_block() -> Any:
            nonlocal blocks
            # An iterator that has raised is dead, so a retry opens the file again.
            running, blocks = blocks, None
            with borrowed_globals() if self._runs_user_code else contextlib.nullcontext():
                opened = running or itertools.islice(self._blocks(file, run, fetcher), number, None)
                block = next(opened, None)
                if block is None:
                    return None
                bad: list[tuple[int, Failure]] = []
                if self._functions:
                    seed_globals(key("preprocess", run, file, number))
                watch, rows = observer.watch, block()
                tell = watch and (lambda row: watch(row if row is None else base + int(row)))
                found = run_functions(self._functions, rows, lambda *pair: bad.append(pair), tell)
            blocks = opened
            return *found, len(rows.numbers), bad

        for number in itertools.count(start):
            found = self._with_retries(next_block, name, fetcher)
            if found is None:
                return
            samples, rows, count, bad = found
            observer.scanned(count, [self._error(base + row, failure) for row, failure in bad])
            yield number, samples, base + rows

    @property
    def _runs_user_code(self) -> bool:
        return bool(self._functions) or callable(self._format)

    def _blocks(self, file: int, run: int, fetcher: Fetcher) -> Iterator[Any]:
        blocks = formats.read_blocks(self._format, self._files[file], fetcher, self._options)
        for number in itertools.count():
            if callable(self._format):
                seed_globals(key("format", run, file, number))
            if (block := next(blocks, None)) is None:
                return
            yield block

    def _with_retries(self, work: Callable[[], Any], name: str, fetcher: Fetcher) -> Any:
        try:
            return fetcher.retries.retrying(work, name, is_transient)
        except (RaydlError, MemoryError):
            raise
        except Exception as error:
            raise RaydlError(f"Reading {name} failed: {describe(error)}") from error

    def _fingerprint(self) -> str:
        settings: dict[str, Any] = {
            "shuffle_buffer": self._buffer,
            "repeat": self._repeat,
            "overlap": self._overlap,
        }
        marks = [
            str(f.fingerprint)
            for f in (*self._functions, self._format)
            if hasattr(f, "fingerprint")
        ]
        settings |= {"preprocess": len(self._functions), "fingerprint": " ".join(marks) or None}
        return f"{fingerprint.of_call('Stream', settings)} of {self._files.fingerprint()}"

    def _local_paths(self) -> list[str]:
        return self._files.local_paths()

    def _file(self, origin: int) -> str:
        return str(self._files[origin >> _ROW_BITS])

    def _error(self, origin: int, failure: Failure) -> SampleError:
        return failure.of_sample(origin % (1 << _ROW_BITS), self._file(origin))

    def _all_survivors(self, fetcher: Fetcher) -> Iterator[tuple[int, Samples, np.ndarray]]:
        """In the order of the files, passing over bad rows, which their own lane reports."""
        for file in range(len(self._files)):
            yield from self._survivors(file, 0, 0, fetcher, Observer())

    def _schema(self) -> Tree | None:
        example = self._example()
        return None if example is None else schema.infer(example)

    def _example(self) -> Tree | None:
        with (
            contextlib.closing(Fetcher(RetryPolicy(0))) as fetcher,
            contextlib.suppress(RaydlError),
        ):
            for _, samples, _ in itertools.islice(
                self._all_survivors(fetcher), _BLOCKS_FOR_AN_EXAMPLE
            ):
                if len(samples):
                    return as_rows(samples[:1])[0]
        return None
