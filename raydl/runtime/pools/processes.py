"""A pool of reader processes, which it starts, waits for, and replaces when they die."""

import contextlib
import os
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from raydl.core import waiting
from raydl.errors import RaydlError, StalledError
from raydl.order import lane_layout
from raydl.order.base import Request
from raydl.readers import is_spread, reader_count, thread_count
from raydl.runtime import cgroups, cores
from raydl.runtime.pools.base import Call, CallLost, Describe, Pool
from raydl.runtime.pools.launcher import Launcher, Process, ProcessDied, Ticket
from raydl.runtime.pools.shell import Address, ReaderShell
from raydl.runtime.reader import Reply
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport import replies
from raydl.runtime.transport.channel import Channel, Lease
from raydl.runtime.transport.shared_memory import SharedMemoryChannel

T = TypeVar("T")

_SECONDS_TO_FAIL = 0.2  # For a call to a dead process. They pass while the first new reader starts.
_SECONDS_BETWEEN_CHECKS = 1  # Of whether a reader that is waited for has been frozen.
SECONDS_TO_A_SPARE = 3.0


@dataclass
class RunningReader:
    process: Process
    address: Ticket[Address]
    channel: Channel
    pid: int | None = None  # Known from its first reply on.

    def end(self) -> None:
        self.process.kill()
        self.channel.close(self.pid)


@dataclass
class ProcessCall(Call):
    ticket: Ticket[replies.TravellingReply]
    channel: Channel
    lease: Lease
    arrived: replies.TravellingReply | None = None


class ProcessPool(Pool):
    works_ahead = True

    def __init__(self, spec: ShardSpec, launcher: Launcher) -> None:
        super().__init__()
        self._settings = spec.readers
        self._launcher = launcher
        room = launcher.room()
        replicas = spec.replicas_on_node()  # The others need no readers, so these get their part.
        if replicas > 1 and not is_spread(spec.readers):
            room = min(room * replicas, cores.share_here())
        memory = cgroups.free_memory() * replicas / spec.shards_on_node
        self.count = reader_count(spec.readers, room, on_gpu=bool(spec.gpu), memory=memory)
        part = spec.rank.part
        if part.lanes:  # Each reader then has lanes of its own, and works on every step.
            positions = part.positions(part.batch_size)
            cuts = lane_layout.divide(positions, part.batch_size, part.lanes, self.count)
            self.count = len(cuts) - 1
            if self.count > 1:
                self.cuts = cuts
        threads = thread_count(spec.readers, room, self.count)
        self.config = spec.reader_config(threads, "piece" if self.cuts else "whole")
        self._readers: dict[int, RunningReader] = {}
        self._spare_due_at: float | None = None
        self._shares_memory = not is_spread(spec.readers)
        self._finalizer = weakref.finalize(self, _close, self._readers, launcher, os.getpid())
        self._finalizer.atexit = False
        self._start_missing()

    def send(self, reader: int, request: Request) -> ProcessCall:
        if len(self._readers) < self.count:
            self._start_missing()
        running = self._readers[reader]
        marker = None
        if reader in self.watched:
            marker = self._launcher.marker(reader, self.watched[reader])
        elif not self.watched:
            self._launcher.end_search()
        lease = running.channel.lease()
        ticket = running.process.ask(ReaderShell.read, request, lease, marker)
        return ProcessCall(reader, request, ticket, running.channel, lease)

    def has_reply(self, call: Call) -> bool:
        assert isinstance(call, ProcessCall)
        if call.arrived is None and call.ticket.wait(0):
            with contextlib.suppress(Exception):  # `receive` meets it again, in its turn.
                call.arrived = call.ticket.result()
        return call.arrived is not None

    def receive(self, call: Call, describe: Describe) -> Reply:
        assert isinstance(call, ProcessCall)
        arrived = call.arrived or self._await_or_replace(call.reader, call.ticket, describe)
        self._learn_pid(call.reader)
        try:
            reply = replies.receive(arrived, call.channel, call.lease)
        except OSError as error:
            # The reader's death would explain it. If it still answers, a container would.
            ping = self._readers[call.reader].process.ask(ReaderShell.address)
            self._await_or_replace(call.reader, ping, describe)
            self._stop_sharing_memory(
                f"Batches go through the {self._launcher.transport}: shared memory is out of "
                f"reach ({error})."
            )
            raise CallLost(str(error)) from None
        self.fallback = self.fallback or call.channel.fallback
        self._keep_a_spare()
        return reply

    def forget_calls(self) -> None:
        for running in self._readers.values():
            running.channel.recall()

    def stop_readers(self) -> None:
        _end_all(self._readers)
        self._launcher.rest()

    def close(self) -> None:
        self._finalizer()

    def _shared_channel(self) -> Channel:
        return SharedMemoryChannel()

    def _start_missing(self) -> None:
        for reader in range(self.count):
            if reader not in self._readers:
                self._start(reader)

    def _start(self, reader: int) -> None:
        if self._shares_memory:
            channel = self._shared_channel()
            self.transport = channel.name
        else:
            channel = Channel()
            self.transport = self._launcher.transport
        self._spare_due_at = None
        process = self._launcher.start(self.config)
        self._readers[reader] = RunningReader(process, process.ask(ReaderShell.address), channel)

    def _replace(self, reader: int) -> Process:
        """Starts a new process as that reader, and returns the old one."""
        old = self._readers.pop(reader)
        old.end()
        self._start(reader)
        return old.process

    def _keep_a_spare(self) -> None:
        """Waits until the readers have worked for a while, so that a short use pays nothing."""
        now = time.monotonic()
        if self._spare_due_at is not None:
            if now < self._spare_due_at:
                return
            self._launcher.keep_a_spare()
        self._spare_due_at = now + SECONDS_TO_A_SPARE

    def _stop_sharing_memory(self, reason: str) -> None:
        self._shares_memory = False
        self.transport = self._launcher.transport
        self.fallback = reason
        for running in self._readers.values():
            running.channel.close(running.pid)
            running.channel = Channel()

    def _learn_pid(self, reader: int) -> None:
        running = self._readers[reader]
        if running.pid is None:
            running.pid = self._await(reader, running.address, lambda: "its address").pid

    def _await(self, reader: int, ticket: Ticket[T], describe: Describe) -> T:
        def has_ended(seconds: float) -> bool:
            if ticket.wait(min(seconds, _SECONDS_BETWEEN_CHECKS)):
                return True
            self._kill_if_frozen(reader)
            return False

        waiting.until(has_ended, self._settings.timeout, lambda: self._explain(reader, describe()))
        return ticket.result()

    def _await_or_replace(self, reader: int, ticket: Ticket[T], describe: Describe) -> T:
        try:
            return self._await(reader, ticket, describe)
        except ProcessDied as error:
            dead = {reader: self._replace(reader)}
            if error.could_not_start:
                raise RaydlError(f"A reader could not start. {error}") from None
            for other in self._others_that_are_dead(reader):  # So that all start side by side.
                dead[other] = self._replace(other)
            reports = {
                number: self._launcher.last_report(number, process)
                for number, process in dead.items()
            }
            raise CallLost(str(error), reports) from None
        except StalledError:
            self._replace(reader)  # So that another pass does not queue behind the stuck call.
            raise

    def _others_that_are_dead(self, reader: int) -> list[int]:
        """Asks the other readers. A dead one fails at once, while a busy one does not answer."""
        pings = {
            other: running.process.ask(ReaderShell.address)
            for other, running in self._readers.items()
            if other != reader
        }
        deadline = time.monotonic() + _SECONDS_TO_FAIL
        dead = []
        for other, ping in pings.items():
            if ping.wait(max(deadline - time.monotonic(), 0)):
                try:
                    ping.result()
                except ProcessDied:
                    dead.append(other)
        return dead

    def _kill_if_frozen(self, reader: int) -> None:
        """Kills a reader that a signal has stopped. On another node, that cannot be seen."""
        running = self._readers[reader]
        if running.pid and not is_spread(self._settings) and _is_stopped(running.pid):
            running.process.kill()

    def _explain(self, reader: int, awaited: str) -> str:
        ticket = self._readers[reader].address
        if not ticket.wait(0):
            return self._launcher.explain_start(reader)
        try:
            node, pid = ticket.result()
        except ProcessDied:
            return self._launcher.explain_start(reader)
        return (
            f"{awaited} from reader {reader}, process {pid} on {node}. Its storage or your "
            f"code may be stuck: `py-spy dump --pid {pid}` there shows where, as does a debugger "
            "with Readers(per_shard=0)."
        )


def _is_stopped(pid: int) -> bool:
    try:
        return "State:\tT" in Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return False


def _end_all(readers: dict[int, RunningReader]) -> None:
    while readers:
        _, running = readers.popitem()
        running.end()


def _close(readers: dict[int, RunningReader], launcher: Launcher, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork of the trainer does not own its readers.
        _end_all(readers)
    launcher.close()
