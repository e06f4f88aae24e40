"""Kills a loader's actors at random moments, for the chaos benchmark and its short test."""

import contextlib
import hashlib
import itertools
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil
import ray

import raydl

EVENTS = ("one", "several", "during recovery")
_ACTORS = {"ReaderShell": 2, "Coordinator": 1}
_SPARE = "SpareReader"
_TITLES = tuple(f"ray::{kind}" for kind in [*_ACTORS, _SPARE])
_BATCH_SIZE = 16


def actor_pids(kind: str) -> list[int]:
    """Of the actors of one class on the Ray that this process started.

    A spare counts as a reader once it has become one.
    """
    kinds = {kind, _SPARE} if kind == "ReaderShell" else {kind}
    spares = getattr(sys.modules.get("raydl.runtime.pools.spare"), "spares", {})
    waiting = {each.actor._actor_id.hex() for each in spares.values() if each.actor}
    actors = ray._private.state.actors()
    return sorted(
        actor["Pid"]
        for actor_id, actor in actors.items()
        if actor["State"] == "ALIVE"
        and actor["ActorClassName"] in kinds
        and actor_id not in waiting
    )


class Stall(NamedTuple):
    kind: str  # One of `EVENTS`.
    kills: int
    seconds: float  # The longest step.


def _once_started(kind: str, count: int) -> list[int]:
    """The coordinator starts only after the first batch."""
    for _ in range(600):
        if len(pids := actor_pids(kind)) >= count:
            return pids
        time.sleep(0.1)
    raise TimeoutError(f"Fewer than {count} of {kind} are alive.")


def _strike(victims: list[int], alive: list[int], again: bool, delay: float) -> int:
    """With `again`, a successor is killed too, as it starts. Returns the number killed."""
    for victim in victims:
        os.kill(victim, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while again and time.monotonic() < deadline:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                # Ray gives a worker the name of its actor before the constructor runs.
                if process.pid not in alive and "".join(process.cmdline()).startswith(_TITLES):
                    time.sleep(delay)
                    process.kill()
                    victims.append(process.pid)
                    return len(victims)
        time.sleep(0.03)
    return len(victims)


def kill_and_compare(
    source: Any, transform: list, kills: int, seed: int, calm_seconds: float = 0
) -> tuple[list[Stall], int]:
    """Two ranks run until `kills` actors have died. Returns the stalls, and the epochs run.

    Before each event they run for `calm_seconds`.
    Raises if a batch or a saved state differs from that of an undisturbed run.
    """
    warnings.filterwarnings("ignore", ".*gets a filler")
    chance, stalls = random.Random(seed), []

    def build(per_shard: int) -> raydl.Loader:
        readers = raydl.Readers(per_shard=per_shard)
        return raydl.Loader(
            source, global_batch_size=_BATCH_SIZE, transform=transform, readers=readers
        )

    with build(1) as loader, build(0) as calm, ThreadPoolExecutor(3) as threads:
        runs, expected = list(map(_steps, loader.streaming_split(2))), _steps(calm.iterator())

        def step() -> tuple[float, int]:
            started = time.monotonic()
            (left, state), (right, other_state) = threads.map(next, runs)
            took = time.monotonic() - started
            assert (left + right, state) == next(expected) and state == other_state
            return took, state["epoch"]

        def living() -> list[int]:
            return [pid for kind in _ACTORS for pid in actor_pids(kind)]

        step()
        events = itertools.cycle(EVENTS)
        while sum(stall.kills for stall in stalls) < kills:
            calm_until = time.monotonic() + calm_seconds
            while time.monotonic() < calm_until:
                step()
            alive = [pid for kind, count in _ACTORS.items() for pid in _once_started(kind, count)]
            event = next(events)
            victims = chance.sample(alive, chance.randint(2, 3) if event == "several" else 1)
            delay = chance.choice([0, chance.uniform(0, 0.1)])
            strike = threads.submit(_strike, victims, alive, event == "during recovery", delay)
            # Prefetched batches hide a death for a while, so go on until its successor has served.
            taken = [step()]
            while not strike.done() or len(set(living()) - set(victims)) < len(alive):
                taken += [step() for _ in range(8)]
            taken += [step() for _ in range(8)]
            stalls.append(Stall(event, strike.result(), max(took for took, _ in taken)))
        epochs = step()[1]
    return stalls, epochs


def _steps(shard: raydl.Shard) -> Iterator[tuple[list[str], dict[str, Any]]]:
    for batch in itertools.chain.from_iterable(itertools.repeat(shard)):
        columns = [column[batch.valid].numpy() for column in batch.values()]
        rows = (b"".join(value.tobytes() for value in row) for row in zip(*columns, strict=True))
        yield [hashlib.md5(row).hexdigest() for row in rows], shard.state_dict()
