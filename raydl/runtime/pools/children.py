"""Reader processes as children of the training process, for jobs that run no Ray.

A child is a new interpreter. A fork would inherit the trainer's CUDA context and locks, and
`multiprocessing` would run the user's script again. What the script defines arrives by value.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

from ray import cloudpickle

from raydl.core import waiting
from raydl.runtime import cores
from raydl.runtime.crash_search import Marker, Report
from raydl.runtime.pools import child_main
from raydl.runtime.pools.launcher import Launcher, Process, ProcessDied
from raydl.runtime.spec import ReaderConfig, ShardSpec
from raydl.runtime.transport import memory_file, messages

# The kernel kills the child when the thread that started it ends, whatever the child is doing.
# That is asked for first, since the imports take a while.
_PROGRAM = """\
# raydl reader
import ctypes, json, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
trainer, connection, pipeline_file = map(int, sys.argv[1:])
if os.getppid() == trainer:
    sys.path[:], sys.argv[:] = json.load(sys.stdin)
    from raydl.runtime.pools.child_main import serve
    serve(connection, pipeline_file)
"""

Answer = futures.Future[memoryview | None]  # It is `None` if the child has died first.


class Child(Process):
    """Two threads do all the talking, so a full socket blocks nobody and Ctrl-C cuts no message."""

    def __init__(self, pipeline_file: int, config: ReaderConfig) -> None:
        self.last_report: Report | None = None
        self._trainer = os.getpid()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(messages.frame(config))
        self._lock = threading.Lock()
        self._awaited: deque[Answer] = deque()
        self._death: str | None = None
        self._start_failure: str | None = None
        self._has_answered = False
        self._is_killed = False
        self._process: subprocess.Popen[bytes] | None = None
        own_file = os.dup(pipeline_file)  # The launcher may close before the thread gets to it.
        threading.Thread(target=self._run, args=[own_file], name="raydl-ask", daemon=True).start()

    def ask(self, method: str, *arguments: object) -> Answer:
        message = messages.frame((method, arguments))
        answer: Answer = futures.Future()
        with self._lock:
            if self._death:
                answer.set_result(None)
                return answer
            try:
                self._awaited.append(answer)
                self._outbox.put(message)
            except KeyboardInterrupt:  # Between the two, answers would go to the wrong calls.
                self.kill()
                raise
        return answer

    def wait(self, ticket: Answer, seconds: float) -> bool:
        if seconds and not ticket.done():
            futures.wait([ticket], seconds)
        return ticket.done()

    def get(
        self,
        ticket: Answer,
        timeout: float,
        explain: Callable[[], str],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        def has_come(seconds: float) -> bool:
            if self.wait(ticket, min(seconds, 1)):
                return True
            meanwhile()
            if self._process and self._process.poll() is not None:
                self.kill()  # A process that it has forked holds the socket open.
            return False

        waiting.until(has_come, timeout, explain)
        packed = ticket.result()
        if packed is None:
            raise ProcessDied(str(self._start_failure or self._death), bool(self._start_failure))
        outcome: child_main.Outcome = messages.unpack(packed)
        if outcome.error:
            raise outcome.error.rebuild()
        return outcome.value

    def kill(self) -> None:
        if os.getpid() != self._trainer:  # A fork of the trainer does not own its readers.
            return
        self._is_killed = True
        self._outbox.put(None)
        if self._process:
            self._process.kill()

    def _run(self, pipeline_file: int) -> None:
        """Starts the child and sends it the calls. The child lives no longer than this thread."""
        try:
            connection, process = _spawn(pipeline_file)
        except OSError as error:
            self._start_failure = str(error)
            self._note_death(str(error))
            return
        finally:
            os.close(pipeline_file)
        self._process = process
        listener = threading.Thread(
            target=self._listen, args=[connection], name="raydl-listen", daemon=True
        )
        with connection:
            listener.start()
            with contextlib.suppress(OSError):  # It has died.
                while not self._is_killed and (message := self._outbox.get()):
                    connection.sendall(message, socket.MSG_NOSIGNAL)
            if not self._is_killed:  # It is on its way out, and its own exit code says why.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
            process.kill()
            code = process.wait()
            connection.shutdown(socket.SHUT_RDWR)  # What it has sent can still be read.
            listener.join()
        death = f"Process {process.pid} {_describe_exit(code)}."
        if code > 0 and not (self._has_answered or self._start_failure):
            self._start_failure = f"{death} Its own message is in this job's output."
        self._note_death(death)

    def _listen(self, connection: socket.socket) -> None:
        try:
            while kind := connection.recv(1):
                packed = messages.receive(connection)
                if kind == child_main.RESULT:
                    self._has_answered = True
                    self._awaited.popleft().set_result(packed)
                elif kind == child_main.REPORT:
                    self.last_report = messages.unpack(packed)
                else:
                    self._start_failure = messages.unpack(packed)
        except (EOFError, OSError):
            pass
        finally:
            self._outbox.put(None)

    def _note_death(self, reason: str) -> None:
        with self._lock:
            self._death = reason
        while self._awaited:
            self._awaited.popleft().set_result(None)


class ChildLauncher(Launcher):
    transport = "socket"

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        script = sys.modules["__main__"]
        if script.__name__ == "__mp_main__":  # Under `spawn`. No reader could import that name.
            cloudpickle.register_pickle_by_value(script)
        # Through this file in memory, the readers share the source's arrays.
        with contextlib.ExitStack() as undo:
            self._pipeline = undo.enter_context(open(memory_file.create("raydl-pipeline"), "wb"))
            messages.store(spec.pipeline, self._pipeline)
            undo.pop_all()

    def room(self) -> int:
        return cores.share_here(self._spec.shards_on_node)

    def start(self, config: ReaderConfig) -> Child:
        return Child(self._pipeline.fileno(), config)

    def marker(self, reader: int, start: int) -> Marker:
        return Marker(start, child_main.report)

    def last_report(self, reader: int, dead: Child) -> Report | None:
        return dead.last_report

    def close(self) -> None:
        self._pipeline.close()


def _spawn(pipeline_file: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    with theirs, open(memory_file.create("raydl-settings"), "w+") as settings:
        json.dump([sys.path, sys.argv], settings, default=str)
        settings.seek(0)
        inherited = [theirs.fileno(), pipeline_file]
        process = subprocess.Popen(
            # Unbuffered, or what the user's code prints would be lost when the child is killed.
            [sys.executable, "-u", "-c", _PROGRAM, *map(str, [os.getpid(), *inherited])],
            stdin=settings,
            pass_fds=inherited,
            env={"OMP_NUM_THREADS": "1", **os.environ},  # As in a Ray actor.
            start_new_session=True,  # Ctrl-C is for the trainer alone.
        )
    return ours, process


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
