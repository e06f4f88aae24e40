"""A shard's readers, as a feed sees them. This kind is a single one, in the caller's process."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydl.collate.collation import Stage
from raydl.reading.reader import BaseReader, Reader, Result
from raydl.reading.recipe import Recipe
from raydl.reading.stream_reader import StreamReader
from raydl.runtime.assignment import Assignment


@dataclass
class Call:
    reader: int
    request: Any
    ref: Any = None


class Reply(NamedTuple):
    results: list[Result | BaseException]  # One a step, unless an error ends them early.
    seconds: float
    counts: Mapping[str, int]


class ReaderLost(Exception):
    """A reader died, and a new one has been started in its place."""

    def __init__(self, reason: str, suspect: int | None) -> None:
        super().__init__(reason)
        self.suspect = suspect  # The sample that it was at, if it was being watched.


def make_reader(recipe: Recipe, threads: int, stage: Stage, timeout: float) -> BaseReader:
    return (StreamReader if recipe.is_stream else Reader)(recipe, threads, stage, timeout)


class Pool:
    """It reads a call only when its reply is asked for, so a debugger sees a plain stack."""

    count = 1
    works_ahead = False
    watching = False  # Whether readers note each sample first. It is slow.

    def __init__(self, assignment: Assignment) -> None:
        self.cuts: list[int] = []  # Between the readers' rows, where they divide each step.
        cores = max(len(os.sched_getaffinity(0)) // assignment.shards_on_node, 1)
        readers = assignment.readers
        self._reader = make_reader(
            assignment.recipe, readers.threads or cores, "whole", readers.timeout
        )

    def send(self, reader: int, request: Any) -> Call:
        return Call(reader, request)

    def receive(self, call: Call, awaited: Callable[[], str]) -> Reply:
        return Reply(list(self._reader.read(call.request)), 0, self._reader.scratch.take_counts())

    def close(self) -> None:
        self._reader.close()
