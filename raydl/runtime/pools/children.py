"""Reader processes as children of the training process, for jobs that run no Ray.

A child is a new interpreter. A fork would inherit the trainer's CUDA context and locks, and
`multiprocessing` would run the user's script again. What the script defines arrives by value.

The caller's own thread does all the talking, and never blocks on a socket. Any other thread would
have to take the GIL from the training loop for every message.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Concatenate, cast

from ray import cloudpickle

from raydl.runtime import cores
from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.pools import child_main
from raydl.runtime.pools.launcher import Launcher, P, Process, ProcessDied, T, Ticket
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.spec import ReaderConfig, ShardSpec
from raydl.runtime.transport import messages
from raydl.runtime.transport.memory_file import MemoryFile

# The kernel kills the child when the thread that started it ends, whatever the child is doing.
# That is asked for first, since the imports take a while.
_PROGRAM = """\
# raydl reader
import sys
if not sys.path[0]:
    del sys.path[0]  # The working folder may have a json.py of its own.
import ctypes, json, os, signal
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
trainer, connection, pipeline_file = map(int, sys.argv[1:])
if os.getppid() == trainer:
    sys.path[:], sys.argv[:] = json.load(sys.stdin)
    from raydl.runtime.pools.child_main import serve
    serve(connection, pipeline_file)
"""


class Answer:
    """The place for the result of one call."""

    packed: memoryview | None = None


class ChildTicket(Ticket[T]):
    def __init__(self, child: Child, answer: Answer) -> None:
        self._child = child
        self._answer = answer

    def wait(self, seconds: float) -> bool:
        return self._child.wait_for(self._answer, seconds)

    def result(self) -> T:
        if self._answer.packed is None:
            raise self._child.death()
        outcome: child_main.Outcome = messages.unpack(self._answer.packed)
        if outcome.error:
            raise outcome.error.rebuild()
        return cast(T, outcome.value)


class Child(Process):
    """The trainer's end of one child."""

    def __init__(self, pipeline: MemoryFile, config: ReaderConfig) -> None:
        self.last_report: Report | None = None  # Of the call that is running.
        self._unsent = deque([messages.Outgoing(child_main.CONFIG, config)])
        self._unanswered: deque[Answer] = deque()
        self._has_answered = False
        self._start_failure: str | None = None
        self._is_over = False  # Whether it has ended, and all that it sent has been read.
        self._is_killed = False
        self._process: subprocess.Popen[bytes] | None = None
        # The child's end stays open here as well. So the connection ends only when `_supervise`
        # says so, by which time the exit code is known.
        self._connection, child_end = messages.socket_pair()
        self._connection.setblocking(False)
        for end in (self._connection, child_end):
            weakref.finalize(self, end.close).atexit = False
        threading.Thread(
            target=self._supervise, args=[child_end, pipeline], name="raydl-child", daemon=True
        ).start()

    def ask(
        self, method: Callable[Concatenate[ReaderShell, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> ChildTicket[T]:
        call = child_main.MethodCall(method.__name__, args, kwargs)
        message = messages.Outgoing(child_main.CALL, call)
        answer = Answer()
        try:
            self._unanswered.append(answer)
            self._unsent.append(message)
            self._send_what_fits()
        except BaseException:
            self._give_up()
            raise
        return ChildTicket(self, answer)

    def wait_for(self, answer: Answer, seconds: float) -> bool:
        """Returns whether the answer has come, or the child has ended, within that time."""
        deadline = time.monotonic() + seconds
        while answer.packed is None and not self._is_over:
            if not self._poll(max(deadline - time.monotonic(), 0)):
                return False
            try:
                self._send_what_fits()
                self._receive_one()
            except BaseException:
                self._give_up()
                raise
        return True

    def death(self) -> ProcessDied:
        """Returns the error that says how the child has ended."""
        if self._start_failure:
            return ProcessDied(self._start_failure, could_not_start=True)
        if self._process is None or self._process.returncode is None:
            return ProcessDied("The reader was ended after an interrupt.")
        code = self._process.returncode
        reason = f"Process {self._process.pid} {_describe_exit(code)}."
        if code > 0 and not self._has_answered:
            reason += " Its own message is in this job's output."
            return ProcessDied(reason, could_not_start=True)
        return ProcessDied(reason)

    def kill(self) -> None:
        self._is_killed = True
        if self._process:
            self._process.kill()

    def _give_up(self) -> None:
        """Ends the child. A message may be lost, so later answers could go to the wrong calls."""
        self._is_over = True
        self.kill()

    def _poll(self, seconds: float) -> bool:
        """Returns whether there is something to receive or room to send, within that time."""
        poll = select.poll()
        poll.register(self._connection, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        return bool(poll.poll(math.ceil(seconds * 1000)))

    def _send_what_fits(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                self._unsent[0].send(self._connection)
                self._unsent.popleft()

    def _receive_one(self) -> None:
        try:
            kind, packed = messages.receive(self._connection)
        except BlockingIOError:
            return
        except EOFError:
            self._is_over = True
            return
        if kind == child_main.RESULT:
            self._has_answered = True
            self.last_report = None
            self._unanswered.popleft().packed = packed
        elif kind == child_main.REPORT:
            self.last_report = messages.unpack(packed)
        else:
            self._start_failure = messages.unpack(packed)

    def _supervise(self, child_end: socket.socket, pipeline: MemoryFile) -> None:
        """Starts the child and sleeps until it ends. The child lives no longer than this thread."""
        try:
            self._process = _spawn(child_end, pipeline)
            if self._is_killed:
                self._process.kill()
            self._process.wait()
        except Exception as error:
            self._start_failure = str(error)
        finally:
            self._connection.shutdown(socket.SHUT_RDWR)  # What it has sent can still be read.


class ChildLauncher(Launcher):
    transport = "socket"

    def __init__(self, spec: ShardSpec) -> None:
        self._shards_on_node = spec.shards_on_node
        script = sys.modules["__main__"]
        if script.__name__ == "__mp_main__":  # Under `spawn`. No reader could import that name.
            cloudpickle.register_pickle_by_value(script)
        # Through this file, the readers share the source's arrays.
        pieces = messages.pack(spec.pipeline)
        self._pipeline: MemoryFile | None = MemoryFile("raydl-pipeline", pieces)

    def room(self) -> int:
        return cores.share_here(self._shards_on_node)

    def start(self, config: ReaderConfig) -> Child:
        assert self._pipeline
        return Child(self._pipeline, config)

    def marker(self, reader: int, start: int) -> Marker:
        return Marker(start, child_main.report)

    def last_report(self, reader: int, dead: Process) -> Report | None:
        assert isinstance(dead, Child)
        return dead.last_report

    def close(self) -> None:
        self._pipeline = None  # The file stays open for a child that is still being started.


def _spawn(connection: socket.socket, pipeline: MemoryFile) -> subprocess.Popen[bytes]:
    settings = MemoryFile(
        "raydl-settings", [json.dumps([sys.path, sys.argv], default=str).encode()]
    )
    inherited = [connection.fileno(), pipeline.descriptor]
    return subprocess.Popen(
        # Unbuffered, or what the user's code prints would be lost when the child is killed.
        [sys.executable, "-u", "-c", _PROGRAM, str(os.getpid()), *map(str, inherited)],
        stdin=settings.descriptor,
        pass_fds=inherited,
        env={"OMP_NUM_THREADS": "1", **os.environ},  # As in a Ray actor.
        start_new_session=True,  # Ctrl-C is for the trainer alone.
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
