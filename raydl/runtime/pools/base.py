"""A shard's readers, as a feed sees them. This kind is a single one, in the caller's process."""

import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.errors import PathError
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import BaseReader, Reader, Result
from raydl.runtime.setup import ReaderConfig
from raydl.runtime.spec import ShardSpec
from raydl.runtime.stream_reader import StreamReader


@dataclass
class Call:
    reader: int
    request: Any
    ref: Any = None
    loan: Any = None  # For the memory that its large arrays will come in.


class Reply(NamedTuple):
    results: list[Result | BaseException]  # One a step, unless an error ends them early.
    seconds: float
    counts: Mapping[str, float]


class ReaderLost(Exception):
    """A reader died, and a new one has been started in its place."""

    def __init__(self, reason: str, suspect: int | None) -> None:
        super().__init__(reason)
        self.suspect = suspect  # The sample that it was at, if it was being watched.


class Pool:
    """It reads a call only when its reply is asked for, so a debugger sees a plain stack."""

    count = 1
    works_ahead = False
    most_ahead = sys.maxsize  # Calls to one reader that may be under way.
    watching = False  # Whether readers note each sample first. It is slow.
    fallback: str | None = None  # Why a slower way is taken than the one that was meant.

    def __init__(self, spec: ShardSpec) -> None:
        self.cuts: list[int] = []  # Between the readers' rows, where they divide each step.
        cores = max(len(os.sched_getaffinity(0)) // spec.shards_on_node, 1)
        readers = spec.readers
        self.setup = spec.setup(readers.threads or cores, "whole")
        self._reader = make_reader(spec.pipeline, self.setup, BufferPool(IDLE_BUFFERS))
        self._reader.check_gpu()

    def send(self, reader: int, request: Any) -> Call:
        return Call(reader, request)

    def receive(self, call: Call, awaited: Callable[[], str]) -> Reply:
        return Reply(list(self._reader.read(call.request)), 0, self._reader.take_counts())

    def forget_calls(self) -> None:
        """The calls under way will never be received."""

    def close(self) -> None:
        self._reader.close()


def make_reader(pipeline: Pipeline, setup: ReaderConfig, buffers: BufferPool) -> BaseReader:
    # Otherwise every sample would be missing, and would count as a bad one.
    for path in pipeline.source._local_paths():
        if not os.path.exists(path) or (os.path.isdir(path) and _is_empty(path)):
            raise PathError(
                f"{path} is missing or empty on {_this_node()}, where a reader runs. Mount it on "
                "every node, copy it there, or use a URI such as s3://."
            )
    return (StreamReader if pipeline.is_stream else Reader)(pipeline, setup, buffers)


def ray_session() -> tuple[str, str] | None:
    if "ray" not in sys.modules:
        return None
    from raydl.runtime import cluster

    return cluster.session()


def _is_empty(folder: str) -> bool:
    """As a mount point is, when nothing is mounted on it."""
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return False


def _this_node() -> str:
    session = ray_session()
    return f"node {socket.gethostname()}" + (f" (Ray node {session[1]})" if session else "")
