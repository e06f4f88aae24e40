"""The CPU time and the memory of a contender, over all of its processes."""

import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from testbed.kills import actor_pids

_BUSY = 0.05  # Of a core.


class Cost(NamedTuple):
    microseconds: float  # Of CPU, for each sample.
    megabytes: float


class Meter:
    """Other contenders are alive but idle, so a contender's processes are those that work."""

    def start(self) -> None:
        self._before = _cpu_seconds()
        self._started = time.perf_counter()

    def stop(self) -> float:
        self._seconds = time.perf_counter() - self._started
        self._used = {p: now - self._before.get(p, 0) for p, now in _cpu_seconds().items()}
        return self._seconds

    def cost(self, samples: int) -> Cost:
        """The memory is the PSS of the consumer, its workers and, if those are Ray's, Ray."""
        own = {p for p, used in self._used.items() if used > _BUSY * self._seconds}
        if any(_name(process).startswith("ray::") for process in own):
            own |= {p for p in self._used if _is_ray_itself(p)}
        return Cost(sum(self._used.values()) / samples * 1e6, _pss({*own, psutil.Process()}) / 1e6)


def private_megabytes(pid: int | str) -> float:
    """Memory that is the process's own: neither shared libraries nor shared memory."""
    return _status_megabytes(pid, "RssAnon")


def resident_megabytes(pid: int | str) -> float:
    return _status_megabytes(pid, "VmRSS")


def reader_pids() -> list[int]:
    return actor_pids("ReaderShell")


def readers_megabytes() -> float:
    return sum(map(private_megabytes, reader_pids()))


def _status_megabytes(pid: int | str, field: str) -> float:
    with open(f"/proc/{pid}/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _cpu_seconds() -> dict[psutil.Process, float]:
    seconds = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def _pss(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def _name(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline()[:3])
    except psutil.Error:
        return ""


def _is_ray_itself(process: psutil.Process) -> bool:
    name = _name(process)
    return "/ray/" in name or "Agent" in name
