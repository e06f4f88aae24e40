"""A shard's reader actors: started, awaited, and replaced when they die."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError

from raydl.errors import RaydlError, StalledError
from raydl.order import lanes
from raydl.order.base import Request
from raydl.readers import is_spread, reader_count, reserved, thread_count
from raydl.runtime import cluster
from raydl.runtime.cluster import Actor
from raydl.runtime.crash_search import Report
from raydl.runtime.pools.base import Call, CallLost, Pool
from raydl.runtime.pools.reader_actor import CrashLogActor, ReaderActor, Watch
from raydl.runtime.reader import Reply
from raydl.runtime.session import Session, ray_session
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport import replies
from raydl.runtime.transport.channel import Channel, Lease
from raydl.runtime.transport.shared_memory import SharedMemoryChannel

_DEATHS = (RayActorError, ObjectLostError, OutOfMemoryError)
_SECONDS_TO_FAIL = 0.2  # It passes while the first new reader starts.


@dataclass
class Worker:
    actor: Actor
    address: ray.ObjectRef  # Its node and process.
    channel: Channel
    pid: int | None = None  # Known from its first reply on.


@dataclass
class ActorCall(Call):
    ref: ray.ObjectRef
    channel: Channel
    lease: Lease
    sent: replies.Sent | None = None


class ActorPool(Pool):
    works_ahead = True

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__()
        self._settings = readers = spec.readers
        if is_spread(readers):  # Half, so that a validation loader finds room too.
            room = max(cluster.room_for(reserved(readers)) // (2 * spec.rank.world_size), 1)
        else:
            room = max(cluster.cores_here() // spec.shards_on_node, 1)
        self.count, part = reader_count(readers, room, bool(spec.gpu)), spec.rank.part
        if part.lanes:
            positions = part.positions(part.batch_size)
            cuts = lanes.divide(positions, part.batch_size, part.lanes, self.count)
            self.count = len(cuts) - 1
            self.cuts = cuts if self.count > 1 else []
        threads = thread_count(readers, room, self.count)
        self.config = spec.reader_config(threads, "piece" if self.cuts else "whole")
        # Through the object store, the readers of a node share the source's arrays.
        self._pipeline = ray.put(spec.pipeline)
        self._workers: dict[int, Worker] = {}
        self._is_direct = not is_spread(readers)  # Whether arrays bypass the object store.
        self._log: Actor | None = None
        self._end_all = weakref.finalize(self, _end, self._workers, ray_session())
        self._end_all.atexit = False
        for reader in range(self.count):
            self._start(reader)

    def send(self, reader: int, request: Request) -> ActorCall:
        worker, watch = self._workers[reader], None
        if reader in self.watched:
            self._log = self._log or CrashLogActor.options(**cluster.on_this_node()).remote()
            watch = Watch(self._log, reader, self.watched[reader])
        elif not self.watched:
            self._log = None
        lease = worker.channel.lease()
        ref = worker.actor.read.remote(request, lease, watch)
        return ActorCall(reader, request, ref, worker.channel, lease)

    def has_reply(self, call: ActorCall) -> bool:
        if call.sent is None and ray.wait([call.ref], timeout=0)[0]:
            try:
                call.sent = self._await(call.reader, call.ref, str)
            except RayError:
                return False
        return call.sent is not None

    def receive(self, call: ActorCall, awaited: Callable[[], str]) -> Reply:
        sent = call.sent or self._await_or_replace(call.reader, call.ref, awaited)
        worker = self._workers[call.reader]
        worker.pid = worker.pid or ray.get(worker.address)[1]
        try:
            reply = replies.receive(sent, call.channel, call.lease)
        except OSError as error:
            # Its death would explain it. If it still answers, so would a container.
            self._await_or_replace(call.reader, worker.actor.address.remote(), awaited)
            self._fall_back(
                f"Batches go through the object store: shared memory is out of reach ({error})."
            )
            raise CallLost(str(error)) from None
        self.fallback = self.fallback or call.channel.fallback
        return reply

    def forget_calls(self) -> None:
        for worker in self._workers.values():
            worker.channel.recall()

    def close(self) -> None:
        self._end_all()
        self._log = None

    def _options(self) -> dict[str, Any]:
        return cluster.reader_options(self._settings)

    def _direct_channel(self) -> Channel:
        return SharedMemoryChannel()

    def _start(self, reader: int) -> None:
        if reader in self._workers:
            ray.kill(self._workers[reader].actor)
            self._workers[reader].channel.close(self._workers[reader].pid)
        channel = self._direct_channel() if self._is_direct else Channel()
        actor = ReaderActor.options(**self._options()).remote(self._pipeline, self.config)
        self._workers[reader] = Worker(actor, actor.address.remote(), channel)
        self.transport = channel.name

    def _fall_back(self, reason: str) -> None:
        self._is_direct, self.transport, self.fallback = False, Channel.name, reason
        for worker in self._workers.values():
            worker.channel.close(worker.pid)
            worker.channel = Channel()

    def _await(self, reader: int, ref: ray.ObjectRef, awaited: Callable[[], str]) -> Any:
        return cluster.get(
            ref,
            self._settings.timeout,
            lambda: self._explain(reader, awaited()),
            meanwhile=lambda: self._kill_if_stopped(reader),
        )

    def _await_or_replace(self, reader: int, ref: ray.ObjectRef, awaited: Callable[[], str]) -> Any:
        try:
            return self._await(reader, ref, awaited)
        except _DEATHS as error:
            self._start(reader)
            if getattr(error, "actor_init_failed", False):
                raise RaydlError(f"A reader could not start. {error}") from None
            others = self._find_dead([n for n in self._workers if n != reader])
            for other in others:  # Now, so that they all start side by side.
                self._start(other)
            dead = {n: self._last_report(n) for n in (reader, *others)}
            raise CallLost(str(error), dead) from None
        except StalledError:
            self._start(reader)  # So that another pass does not queue behind the stuck one.
            raise

    def _find_dead(self, readers: list[int]) -> list[int]:
        """A call to a dead actor fails at once, while a busy one leaves it unanswered."""
        asked = {self._workers[reader].actor.address.remote(): reader for reader in readers}
        dead = []
        for ref in ray.wait(list(asked), num_returns=len(asked), timeout=_SECONDS_TO_FAIL)[0]:
            try:
                cluster.get(ref, self._settings.timeout, str)
            except _DEATHS:
                dead.append(asked[ref])
        return dead

    def _last_report(self, reader: int) -> Report | None:
        if self._log is None:
            return None
        try:
            taken = self._log.take.remote(reader)
            return cluster.get(taken, self._settings.timeout, lambda: "the search for a crash.")
        except _DEATHS:
            self._log = None
            return None

    def _kill_if_stopped(self, reader: int) -> None:
        """Only beside its consumer can a frozen reader be told from a busy one."""
        worker = self._workers[reader]
        if worker.pid and not is_spread(self._settings):
            with contextlib.suppress(OSError):
                if "State:\tT" in Path(f"/proc/{worker.pid}/status").read_text(errors="replace"):
                    ray.kill(worker.actor)

    def _explain(self, reader: int, awaited: str) -> str:
        try:
            node, pid = ray.get(self._workers[reader].address, timeout=0)
        except RayError:
            if not is_spread(self._settings):
                return f"reader {reader} to start on this node, which may be overloaded."
            return (
                f"reader {reader} to be scheduled. It asks for "
                f"{reserved(self._settings)}, and the cluster has "
                f"{cluster.free_resources()} free. Ask for less with Readers(resources=..., "
                'per_shard=...), add nodes, or use placement="local", which reserves nothing.'
            )
        return (
            f"{awaited} from reader {reader}, process {pid} on {node}. Its storage or your "
            f"code may be stuck: `py-spy dump --pid {pid}` there shows where, as does a debugger "
            "with Readers(per_shard=0)."
        )


def _end(workers: dict[int, Worker], session: Session | None) -> None:
    while workers:
        _, worker = workers.popitem()
        if ray_session() == session:
            ray.kill(worker.actor)
        worker.channel.close(worker.pid)
