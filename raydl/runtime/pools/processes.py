"""A shard's reader processes: started, awaited, and replaced when they die."""

import contextlib
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydl.errors import RaydlError, StalledError
from raydl.order import lane_layout
from raydl.order.base import Request
from raydl.readers import is_spread, reader_count, thread_count
from raydl.runtime import cgroups
from raydl.runtime.pools.base import Call, CallLost, Pool
from raydl.runtime.pools.launcher import Launcher, Process, ProcessDied, Ticket
from raydl.runtime.reader import Reply
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport import replies
from raydl.runtime.transport.channel import Channel, Lease
from raydl.runtime.transport.shared_memory import SharedMemoryChannel

_SECONDS_TO_FAIL = 0.2  # It passes while the first new reader starts.


@dataclass
class Worker:
    process: Process
    address: Ticket  # Its node and process ID.
    channel: Channel
    pid: int | None = None  # Known from its first reply on.


@dataclass
class ProcessCall(Call):
    process: Process
    ticket: Ticket
    channel: Channel
    lease: Lease
    sent: replies.Sent | None = None


class ProcessPool(Pool):
    works_ahead = True

    def __init__(self, spec: ShardSpec, launcher: Launcher) -> None:
        super().__init__()
        self._settings = readers = spec.readers
        self._launcher = launcher
        room = launcher.room()
        part = spec.rank.part
        memory = cgroups.free_memory() / spec.shards_on_node
        self.count = reader_count(readers, room, bool(spec.gpu), memory)
        if part.lanes:
            positions = part.positions(part.batch_size)
            cuts = lane_layout.divide(positions, part.batch_size, part.lanes, self.count)
            self.count = len(cuts) - 1
            self.cuts = cuts if self.count > 1 else []
        threads = thread_count(readers, room, self.count)
        self.config = spec.reader_config(threads, "piece" if self.cuts else "whole")
        self._workers: dict[int, Worker] = {}
        self._is_direct = not is_spread(readers)  # Whether arrays go through shared memory.
        self._end_all = weakref.finalize(self, _end, self._workers, launcher)
        self._end_all.atexit = False
        for reader in range(self.count):
            self._start(reader)

    def send(self, reader: int, request: Request) -> ProcessCall:
        worker = self._workers[reader]
        marker = None
        if reader in self.watched:
            marker = self._launcher.marker(reader, self.watched[reader])
        elif not self.watched:
            self._launcher.end_search()
        lease = worker.channel.lease()
        ticket = worker.process.ask("read", request, lease, marker)
        return ProcessCall(reader, request, worker.process, ticket, worker.channel, lease)

    def has_reply(self, call: ProcessCall) -> bool:
        if call.sent is None and call.process.wait(call.ticket, 0):
            with contextlib.suppress(Exception):  # `receive` meets it again, in its turn.
                call.sent = self._await(call.reader, call.ticket, str)
        return call.sent is not None

    def receive(self, call: ProcessCall, awaited: Callable[[], str]) -> Reply:
        sent = call.sent or self._await_or_replace(call.reader, call.ticket, awaited)
        self._learn_pid(call.reader)
        try:
            reply = replies.receive(sent, call.channel, call.lease)
        except OSError as error:
            # Its death would explain it. If it still answers, so would a container.
            self._await_or_replace(call.reader, call.process.ask("address"), awaited)
            self._fall_back(
                f"Batches go through the {self._launcher.transport}: shared memory is out of "
                f"reach ({error})."
            )
            raise CallLost(str(error)) from None
        self.fallback = self.fallback or call.channel.fallback
        return reply

    def forget_calls(self) -> None:
        for worker in self._workers.values():
            worker.channel.recall()

    def close(self) -> None:
        self._end_all()

    def _direct_channel(self) -> Channel:
        return SharedMemoryChannel()

    def _start(self, reader: int) -> None:
        if reader in self._workers:
            self._workers[reader].process.kill()
            self._workers[reader].channel.close(self._workers[reader].pid)
        channel = self._direct_channel() if self._is_direct else Channel()
        process = self._launcher.start(self.config)
        self._workers[reader] = Worker(process, process.ask("address"), channel)
        self.transport = channel.name if self._is_direct else self._launcher.transport

    def _fall_back(self, reason: str) -> None:
        self._is_direct = False
        self.transport = self._launcher.transport
        self.fallback = reason
        for worker in self._workers.values():
            worker.channel.close(worker.pid)
            worker.channel = Channel()

    def _learn_pid(self, reader: int) -> None:
        worker = self._workers[reader]
        if worker.pid is None:
            _, worker.pid = self._await(reader, worker.address, str)

    def _await(self, reader: int, ticket: Ticket, awaited: Callable[[], str]) -> Any:
        return self._workers[reader].process.get(
            ticket,
            self._settings.timeout,
            lambda: self._explain(reader, awaited()),
            meanwhile=lambda: self._kill_if_stopped(reader),
        )

    def _await_or_replace(self, reader: int, ticket: Ticket, awaited: Callable[[], str]) -> Any:
        try:
            return self._await(reader, ticket, awaited)
        except ProcessDied as error:
            before = {number: worker.process for number, worker in self._workers.items()}
            self._start(reader)
            if error.could_not_start:
                raise RaydlError(f"A reader could not start. {error}") from None
            others = self._find_dead([n for n in self._workers if n != reader])
            for other in others:  # Now, so that they all start side by side.
                self._start(other)
            dead = {n: self._launcher.last_report(n, before[n]) for n in (reader, *others)}
            raise CallLost(str(error), dead) from None
        except StalledError:
            self._start(reader)  # So that another pass does not queue behind the stuck one.
            raise

    def _find_dead(self, readers: list[int]) -> list[int]:
        """A call to a dead process fails at once, while a busy one leaves it unanswered."""
        asked = {reader: self._workers[reader].process.ask("address") for reader in readers}
        deadline = time.monotonic() + _SECONDS_TO_FAIL
        dead = []
        for reader, ticket in asked.items():
            if self._workers[reader].process.wait(ticket, max(deadline - time.monotonic(), 0)):
                try:
                    self._await(reader, ticket, str)
                except ProcessDied:
                    dead.append(reader)
        return dead

    def _kill_if_stopped(self, reader: int) -> None:
        """Only beside its consumer can a frozen reader be told from a busy one."""
        worker = self._workers[reader]
        if worker.pid and not is_spread(self._settings):
            with contextlib.suppress(OSError):
                if "State:\tT" in Path(f"/proc/{worker.pid}/status").read_text(errors="replace"):
                    worker.process.kill()

    def _explain(self, reader: int, awaited: str) -> str:
        worker = self._workers[reader]
        if not worker.process.wait(worker.address, 0):
            return self._launcher.explain_start(reader)
        try:
            node, pid = worker.process.get(worker.address, self._settings.timeout, str)
        except ProcessDied:
            return self._launcher.explain_start(reader)
        return (
            f"{awaited} from reader {reader}, process {pid} on {node}. Its storage or your "
            f"code may be stuck: `py-spy dump --pid {pid}` there shows where, as does a debugger "
            "with Readers(per_shard=0)."
        )


def _end(workers: dict[int, Worker], launcher: Launcher) -> None:
    while workers:
        _, worker = workers.popitem()
        worker.process.kill()
        worker.channel.close(worker.pid)
    launcher.close()
