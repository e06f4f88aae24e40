"""Kills a loader's actors at random moments, for the chaos benchmark and its short test."""

import hashlib
import itertools
import os
import random
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

import raydl

_KINDS = ("ReaderShell", "Coordinator")
_BATCH_SIZE = 16


def actor_pids(kind: str) -> list[int]:
    """Of the actors of one class on the Ray that this process started."""
    actors = ray._private.state.actors().values()
    return sorted(a["Pid"] for a in actors if a["State"] == "ALIVE" and a["ActorClassName"] == kind)


def _once_started(kind: str) -> list[int]:
    """The coordinator starts only after the first batch."""
    for _ in range(600):
        if pids := actor_pids(kind):
            return pids
        time.sleep(0.1)
    raise TimeoutError(f"No {kind} is alive.")


def kill_and_compare(
    source: Any, transform: list, kills: int, seed: int
) -> tuple[list[float], int]:
    """Two ranks run until `kills` actors have died. Returns each kill's stall, and the epochs run.

    Raises if a batch or a saved state differs from that of an undisturbed run.
    """
    warnings.filterwarnings("ignore", ".*gets a filler")
    chance, stalls = random.Random(seed), []

    def build(per_shard: int) -> raydl.Loader:
        readers = raydl.Readers(per_shard=per_shard)
        return raydl.Loader(
            source, global_batch_size=_BATCH_SIZE, transform=transform, readers=readers
        )

    with build(1) as loader, build(0) as calm, ThreadPoolExecutor(2) as ranks:
        runs, expected = list(map(_steps, loader.streaming_split(2))), _steps(calm.iterator())

        def step() -> tuple[float, int]:
            started = time.monotonic()
            (left, state), (right, other_state) = ranks.map(next, runs)
            took = time.monotonic() - started
            assert (left + right, state) == next(expected) and state == other_state
            return took, state["epoch"]

        step()
        while len(stalls) < kills:
            kind = chance.choice(_KINDS)
            victim = chance.choice(_once_started(kind))
            count, moment = len(actor_pids(kind)), chance.uniform(0, 0.02)
            threading.Timer(moment, os.kill, [victim, signal.SIGKILL]).start()
            # Prefetched batches hide a death for a while, so go on until its successor has served.
            taken = [step()]
            while len(set(actor_pids(kind)) - {victim}) < count:
                taken += [step() for _ in range(8)]
            taken += [step() for _ in range(8)]
            stalls.append(max(took for took, _ in taken))
        epochs = step()[1]
    return stalls, epochs


def _steps(shard: raydl.Shard) -> Iterator[tuple[list[str], dict[str, Any]]]:
    for batch in itertools.chain.from_iterable(itertools.repeat(shard)):
        columns = [column[batch.valid].numpy() for column in batch.values()]
        rows = (b"".join(value.tobytes() for value in row) for row in zip(*columns, strict=True))
        yield [hashlib.md5(row).hexdigest() for row in rows], shard.state_dict()
