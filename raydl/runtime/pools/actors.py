"""Reader processes as Ray actors, which can run on any node."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, cast

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from raydl.readers import is_spread, reserved
from raydl.runtime import cluster
from raydl.runtime.cluster import Actor
from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.pools import spare
from raydl.runtime.pools.launcher import Launcher, P, Process, ProcessDied, T, Ticket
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


class ActorTicket(Ticket[T]):
    def __init__(self, ref: ray.ObjectRef, beginning: ray.ObjectRef | None) -> None:
        self._ref = ref
        self._beginning = beginning

    def wait(self, seconds: float) -> bool:
        ready, _ = ray.wait([self._ref], timeout=seconds)
        return bool(ready)

    def result(self) -> T:
        try:
            self._require_a_beginning()
            return cast(T, cluster.value_of(self._ref))
        except _DEATHS as error:
            could_not_start = getattr(error, "actor_init_failed", False)
            raise ProcessDied(str(error), could_not_start) from None

    def _require_a_beginning(self) -> None:
        """A spare lives on if it cannot load its pipeline, where another actor would die."""
        if self._beginning is not None:
            try:
                cluster.value_of(self._beginning)
            except RayTaskError as error:
                raise ProcessDied(str(error), could_not_start=True) from None


class ActorProcess(Process):
    def __init__(self, actor: Actor, beginning: ray.ObjectRef | None = None) -> None:
        self._actor = actor
        self._beginning = beginning  # The call that has made a reader of a spare.
        self._session = ray_session()

    def ask(
        self, method: Callable[Concatenate[ReaderShell, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> ActorTicket[T]:
        ref = getattr(self._actor, method.__name__).remote(*args, **kwargs)
        return ActorTicket(ref, self._beginning)

    def kill(self) -> None:
        if ray_session() == self._session:  # Otherwise it has ended with its Ray.
            ray.kill(self._actor)


class ActorLauncher(Launcher):
    transport = "object store"

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        # Through the object store, the readers of a node share the source's arrays.
        self._pipeline: ray.ObjectRef | None = ray.put(spec.pipeline)
        self._log: Actor | None = None
        self._can_use_a_spare = not spec.gpu and not is_spread(spec.readers)
        self._spare: spare.Spare | None = None

    def room(self) -> int:
        spec = self._spec
        if not is_spread(spec.readers):
            return cluster.cores_here(spec.shards_on_node)
        # Half, so that a validation loader finds room too.
        places = cluster.room_for(reserved(spec.readers)) // 2
        return max(places // spec.rank.world_size, 1)

    def start(self, config: ReaderConfig) -> ActorProcess:
        if self._can_use_a_spare and (actor := spare.take()):
            return ActorProcess(actor, beginning=actor.begin.remote(self._pipeline, config))
        options = cluster.reader_options(config.readers)
        if config.gpu and not is_spread(config.readers):
            options["runtime_env"] = {"env_vars": _same_gpus_as_here()}
        return ActorProcess(ReaderActor.options(**options).remote(self._pipeline, config))

    def keep_a_spare(self) -> None:
        if self._can_use_a_spare:
            pipeline = self._spec.pipeline
            has_user_steps = bool(pipeline.chain.user_objects or pipeline.collation.user_objects)
            self._spare = spare.keep_one(has_user_steps or pipeline.order.data.imports_torch())

    def rest(self) -> None:
        super().rest()
        self._spare = None

    def marker(self, reader: int, start: int) -> Marker:
        if self._log is None:
            self._log = CrashLogActor.options(**cluster.on_this_node()).remote()
        return Marker(start, partial(_report, self._log, reader))

    def last_report(self, reader: int, dead: Process) -> Report | None:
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
        self.rest()
        self._pipeline = None


def _report(log: Actor, reader: int, report: Report) -> None:
    with contextlib.suppress(RayActorError):  # The next round of the search has a new log.
        ray.get(log.put.remote(reader, report))


def _same_gpus_as_here() -> dict[str, str]:
    """Returns variables that give each GPU the same number in a reader as in its consumer.

    Without them, Ray would hide every GPU from an actor that reserves none.
    """
    import torch

    every_gpu = ",".join(map(str, range(torch.cuda.device_count())))
    return {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu),
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST"),
    }
