"""Reader processes as Ray actors."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from raydl.readers import is_spread, reserved
from raydl.runtime import cluster
from raydl.runtime.cluster import Actor
from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.pools.launcher import Launcher, Process, ProcessDied
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.session import ray_session
from raydl.runtime.spec import ReaderConfig, ShardSpec

_DEATHS = (RayActorError, ObjectLostError, OutOfMemoryError)


class CrashLog:
    """Outlives a crashing reader, and keeps its last report."""

    def __init__(self) -> None:
        self._reports: dict[int, Report] = {}

    def put(self, reader: int, report: Report) -> None:
        self._reports[reader] = report

    def take(self, reader: int) -> Report | None:
        return self._reports.pop(reader, None)


ReaderActor: Any = ray.remote(ReaderShell)
CrashLogActor: Any = ray.remote(CrashLog)


class ActorProcess(Process):
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._session = ray_session()

    def ask(self, method: str, *arguments: object) -> ray.ObjectRef:
        return getattr(self._actor, method).remote(*arguments)

    def wait(self, ticket: ray.ObjectRef, seconds: float) -> bool:
        ready, _ = ray.wait([ticket], timeout=seconds)
        return bool(ready)

    def get(
        self,
        ticket: ray.ObjectRef,
        timeout: float,
        explain: Callable[[], str],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        try:
            return cluster.get(ticket, timeout, explain, meanwhile)
        except _DEATHS as error:
            raise ProcessDied(str(error), getattr(error, "actor_init_failed", False)) from None

    def kill(self) -> None:
        if ray_session() == self._session:
            ray.kill(self._actor)


class ActorLauncher(Launcher):
    transport = "object store"

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        # Through the object store, the readers of a node share the source's arrays.
        self._pipeline: ray.ObjectRef | None = ray.put(spec.pipeline)
        self._log: Actor | None = None

    def room(self) -> int:
        spec = self._spec
        if not is_spread(spec.readers):
            return cluster.cores_here(spec.shards_on_node)
        # Half, so that a validation loader finds room too.
        return max(cluster.room_for(reserved(spec.readers)) // (2 * spec.rank.world_size), 1)

    def start(self, config: ReaderConfig) -> ActorProcess:
        options = cluster.reader_options(config.readers)
        if config.gpu and not is_spread(config.readers):
            options["runtime_env"] = {"env_vars": same_gpus_as_here()}
        return ActorProcess(ReaderActor.options(**options).remote(self._pipeline, config))

    def marker(self, reader: int, start: int) -> Marker:
        self._log = self._log or CrashLogActor.options(**cluster.on_this_node()).remote()
        return Marker(start, partial(_report, self._log, reader))

    def last_report(self, reader: int, dead: ActorProcess) -> Report | None:
        if self._log is None:
            return None
        timeout = self._spec.readers.timeout
        try:
            taken = self._log.take.remote(reader)
            return cluster.get(taken, timeout, lambda: "the search for a crash.")
        except _DEATHS:
            self._log = None
            return None

    def end_search(self) -> None:
        self._log = None

    def explain_start(self, reader: int) -> str:
        readers = self._spec.readers
        if not is_spread(readers):
            return super().explain_start(reader)
        return (
            f"reader {reader} to be scheduled. It asks for {reserved(readers)}, and the cluster "
            f"has {cluster.free_resources()} free. Ask for less with Readers(resources=..., "
            'per_shard=...), add nodes, or use placement="local", which reserves nothing.'
        )

    def close(self) -> None:
        self._log = None
        self._pipeline = None


def _report(log: Actor, reader: int, report: Report) -> None:
    with contextlib.suppress(RayActorError):  # The next round of the search has a new log.
        ray.get(log.put.remote(reader, report))


def same_gpus_as_here() -> dict[str, str]:
    """Ray would hide every GPU from an actor that reserves none. With these variables, a device's
    number means the same physical GPU in the reader as in its consumer."""
    import torch

    every_gpu = ",".join(map(str, range(torch.cuda.device_count())))
    return {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu),
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST"),
    }
