"""A shard's reader actors: started, awaited, and replaced when they die."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from raydl.core import waiting
from raydl.errors import RaydlError, StalledError
from raydl.order import lanes
from raydl.runtime import cluster
from raydl.runtime.pools.base import Call, Pool, ReaderLost, Reply
from raydl.runtime.pools.reader_actor import CrashMarkerActor, ReaderActor
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport.pickling import unpack, with_arrays
from raydl.runtime.transport.shared_memory import Borrower, Claim


class ActorPool(Pool):
    works_ahead = True

    def __init__(self, spec: ShardSpec) -> None:
        self._settings = spec.readers
        readers, part = spec.readers, spec.part
        if readers._is_spread:  # Half, so that a validation loader finds room too.
            room = max(cluster.room_for(readers._reserved) // (2 * spec.world_size), 1)
        else:
            room = max(cluster.cores_here() // spec.shards_on_node, 1)
        self.count, self.cuts = readers._count(room, bool(spec.gpu)), []
        if part.lanes:
            positions = part.positions(part.batch_size)
            cuts = lanes.divide(positions, part.batch_size, part.lanes, self.count)
            self.count = len(cuts) - 1
            self.cuts = cuts if self.count > 1 else []
        threads = readers._threads(room, self.count)
        self.setup = spec.setup(threads, "piece" if self.cuts else "whole")
        # Through the object store, the readers of a node share the source's arrays.
        self._pipeline = ray.put(spec.pipeline)
        self._actors: dict[int, Any] = {}
        self._addresses: dict[int, Any] = {}
        self._borrowers = {reader: Borrower() for reader in range(self.count)}
        self._shares_memory = not readers._is_spread
        self._marker: Any = None
        self._kill_all = weakref.finalize(self, _kill, self._actors, cluster.session())
        self._kill_all.atexit = False
        for reader in range(self.count):
            self._start(reader)

    def send(self, reader: int, request: Any) -> Call:
        claim = self._borrowers[reader].claim() if self._shares_memory else None
        return self._call(reader, request, claim)

    def receive(self, call: Call, awaited: Callable[[], str]) -> Reply:
        try:
            reply = waiting.get(
                call.ref, self._settings.timeout, lambda: self._explain(call.reader, awaited())
            )
        except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
            if getattr(error, "actor_init_failed", False):
                self._start(call.reader)
                raise RaydlError(f"A reader could not start. {error}") from None
            self._start(call.reader)
            suspect = self._marker and ray.get(self._marker.take.remote(call.reader))
            raise ReaderLost(str(error), suspect) from None
        except StalledError:
            self._start(call.reader)  # So that another pass does not queue behind the stuck one.
            raise
        return reply._replace(results=self._borrowed(call, list(map(unpack, reply.results))))

    def close(self) -> None:
        self._kill_all()
        self._borrowers.clear()
        self._marker = None

    def _borrowed(self, call: Call, results: list[Any]) -> list[Any]:
        if not isinstance(call.loan, Claim):
            return results
        try:
            return with_arrays(results, partial(self._borrowers[call.reader].borrow, call.loan))
        except OSError as error:
            # Its death would explain it. Unless sharing has worked before, so would a container.
            self._shares_memory = any(each.has_worked for each in self._borrowers.values())
            self._start(call.reader)
            raise ReaderLost(str(error), None) from None

    def _call(self, reader: int, request: Any, loan: Any) -> Call:
        if not self.watching:
            self._marker = None
        elif self._marker is None:
            self._marker = CrashMarkerActor.options(**cluster.on_this_node()).remote()
        watch = self._marker and (self._marker, reader)
        return Call(reader, request, self._actors[reader].read.remote(request, watch, loan), loan)

    def _options(self) -> dict[str, Any]:
        return cluster.reader_options(self._settings)

    def _start(self, reader: int) -> None:
        if reader in self._actors:
            ray.kill(self._actors[reader])
        self._actors[reader] = ReaderActor.options(**self._options()).remote(
            self._pipeline, self.setup
        )
        self._addresses[reader] = self._actors[reader].address.remote()

    def _explain(self, reader: int, awaited: str) -> str:
        try:
            node, pid = ray.get(self._addresses[reader], timeout=0)
        except ray.exceptions.RayError:
            if not self._settings._is_spread:
                return f"reader {reader} to start on this node, which may be overloaded."
            return (
                f"reader {reader} to be scheduled. It asks for "
                f"{self._settings._reserved}, and the cluster has "
                f"{cluster.free_resources()} free. Ask for less with Readers(resources=..., "
                'per_shard=...), add nodes, or use placement="local", which reserves nothing.'
            )
        return (
            f"{awaited} from reader {reader}, process {pid} on {node}. Its storage or your "
            f"code may be stuck: `py-spy dump --pid {pid}` there shows where, as does a debugger "
            "with Readers(per_shard=0)."
        )


def _kill(actors: dict[int, Any], session: tuple[str, str] | None) -> None:
    if cluster.session() == session:
        for actor in actors.values():
            ray.kill(actor)
    actors.clear()
