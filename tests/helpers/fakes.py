"""A shard's processes and clock as objects in this process, where a seed decides what happens when.

The prefetcher, the pool, the transport, the link and the readers are the real ones. Only what lies
below them is not: processes, the coordinator's actor, and time. A test's own classes must be
defined at the top of its module.
"""

import itertools
import os
import pickle
import random
import threading
import weakref
from collections import deque

from ray import cloudpickle

from raydl.core import waiting
from raydl.runtime import coordinator, idle, link
from raydl.runtime.crash_search import Marker
from raydl.runtime.pools import opening, processes, shell
from raydl.runtime.pools.launcher import Launcher, Process, ProcessDied, Ticket
from raydl.runtime.transport.pickling import Raised
from raydl.streams.sync import progress_sync

_FIRST_PID = 1 << 23  # Above any real one.


class Crash(BaseException):
    """Raised by a test's sample, it ends the reader's process."""


class Stuck(BaseException):
    """Raised by a test's sample, it makes the reader hang for good."""


def _sent(value):
    return pickle.loads(cloudpickle.dumps(value))


class World:
    """Holds all fakes. Wherever the real ones could get ahead, `chance` decides if they do."""

    def __init__(self, monkeypatch):
        self.chance = random.Random(0)
        self.now = 1000.0
        self.processes = []  # All that were ever started.
        self.coordinators = {}  # The living ones, by name.
        self.coordinators_started = 0
        self.markers = 0  # How many calls were watched for a crash.
        self.on_wait = lambda: None  # Called wherever the consumer looks for a reply.
        self._heartbeats = []
        self._is_beating = False
        self._turns = None
        for module in (waiting, processes, idle, progress_sync):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(idle, "_timers", weakref.WeakSet())
        monkeypatch.setattr(opening, "_launcher", lambda spec: FakeLauncher(self, spec))
        monkeypatch.setattr(processes, "_is_stopped", self._is_frozen)
        monkeypatch.setattr(coordinator, "connect", lambda *given: FakeConnection(self, *given))
        monkeypatch.setattr(link, "ray_session", lambda: FakeConnection.session)
        monkeypatch.setattr(link._Heartbeat, "start", lambda own: self._heartbeats.append(own))
        # Unpickling a class that was sent by value would overwrite the original's methods here.
        monkeypatch.setattr(cloudpickle.cloudpickle, "_PICKLE_BY_VALUE_MODULES", set())
        # These would change the process that runs the tests.
        monkeypatch.setattr(shell, "_keep_freed_memory", lambda: None)
        monkeypatch.setattr(shell, "_load_kernels", lambda: None)
        monkeypatch.setattr(shell, "_enter", lambda folder: None)
        monkeypatch.setattr(shell.gc, "freeze", lambda: None)
        monkeypatch.setenv("RAYON_NUM_THREADS", os.environ.get("RAYON_NUM_THREADS", "1"))

    def readers(self):
        return [process for process in self.processes if process.shell]

    def kill_coordinators(self):
        self.coordinators.clear()

    def monotonic(self):
        self.now += 1e-6
        return self.now

    def sleep(self, seconds):
        before = self.now
        self.now += seconds
        if int(self.now) > int(before):
            self._beat()
        self.switch_ranks()

    def pause(self, seconds):
        """The loop does something else, while the readers and the timers go on."""
        for process in self.readers():
            while process.work():
                pass
        self.sleep(seconds)
        for timer in list(idle._timers):
            timer.check()

    def go_on_a_little(self):
        self.on_wait()
        for actor in [*self.readers(), *self.coordinators.values()]:
            while self.chance.random() < 0.4 and actor.work():
                pass

    def run_ranks(self, functions):
        """Runs them in threads, of which only one runs at a time. Returns their results."""
        self._turns = _Turns(self.chance, functions)
        try:
            return self._turns.run()
        finally:
            self._turns = None

    def switch_ranks(self):
        if self._turns:
            self._turns.switch()

    def _beat(self):
        if not self._is_beating:
            self._is_beating = True
            self._heartbeats = [each for each in self._heartbeats if each.beat()]
            self._is_beating = False

    def _is_frozen(self, pid):
        return self.processes[pid - _FIRST_PID].is_frozen


class _Turns:
    def __init__(self, chance, functions):
        self._chance = chance
        self._functions = functions
        self._gates = {rank: threading.Semaphore(0) for rank in range(len(functions))}
        self._running = None
        self._results = [None] * len(functions)
        self._errors = []

    def run(self):
        threads = [
            threading.Thread(target=self._run_rank, args=[rank], daemon=True)
            for rank in self._gates
        ]
        for thread in threads:
            thread.start()
        self._wake_one()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return self._results

    def switch(self):
        own_gate = self._gates[self._running]
        self._wake_one()
        own_gate.acquire()

    def _run_rank(self, rank):
        self._gates[rank].acquire()
        try:
            self._results[rank] = self._functions[rank]()
        except BaseException as error:
            self._errors.append(error)
        del self._gates[rank]
        self._wake_one()

    def _wake_one(self):
        if self._gates:
            self._running = self._chance.choice(list(self._gates))
            self._gates[self._running].release()


class FakeLauncher(Launcher):
    transport = "fake"

    def __init__(self, world, spec):
        self._world = world
        self._pipeline = cloudpickle.dumps(spec.pipeline)

    def room(self):
        return 2

    def start(self, config):
        return FakeProcess(self._world, shell.ReaderShell(pickle.loads(self._pipeline), config))

    def marker(self, reader, start):
        self._world.markers += 1
        return Marker(start, _report)

    def last_report(self, reader, dead):
        return dead.last_report


def _report(report):
    FakeProcess.running.last_report = report


class FakeProcess(Process):
    running = None

    def __init__(self, world, reader_shell):
        self.world = world
        self.shell = reader_shell  # Until it dies.
        self.pid = _FIRST_PID + len(world.processes)
        self.is_frozen = False
        self.is_stuck = False
        self.last_report = None
        self.calls_made = 0
        self.reads = 0
        self.has_told_its_pid = False
        self._calls = deque()
        world.processes.append(self)

    def ask(self, method, *args):
        ticket = FakeTicket(self)
        self.calls_made += 1
        self._calls.append((ticket, method, _sent(args)))
        return ticket

    def kill(self):
        if self.shell and "_reader" in vars(self.shell):
            self.shell._reader.close()  # Its threads.
        self.shell = None

    def work(self):
        """Runs the next call. Returns False if there is none that it could run."""
        if not (self.shell and self._calls) or self.is_frozen or self.is_stuck:
            return False
        ticket, method, args = self._calls.popleft()
        FakeProcess.running = self
        try:
            if method is shell.ReaderShell.address:
                result = shell.Address("a fake node", self.pid)
            else:
                result = method(self.shell, *args)
                self.reads += 1
            ticket.pickled = cloudpickle.dumps(result)
        except Crash:
            self.kill()
        except Stuck:
            self.is_stuck = True
        finally:
            FakeProcess.running = None
        return True


class FakeTicket(Ticket):
    def __init__(self, process):
        self._process = process
        self.is_first = not process.calls_made
        self.pickled = None

    def wait(self, seconds):
        world = self._process.world
        world.go_on_a_little()
        while seconds and not self._has_ended():
            if not self._process.work():
                world.sleep(seconds)
                break
        return self._has_ended()

    def result(self):
        assert self._has_ended()
        if self.pickled is None:
            raise ProcessDied("It was killed.")
        result = pickle.loads(self.pickled)
        if self.is_first:
            self._process.has_told_its_pid = True
        return result

    def _has_ended(self):
        return self.pickled is not None or self._process.shell is None


class FakeCoordinator:
    def __init__(self, identity, shared_state):
        self.identity = identity
        self.questions = deque()
        self._shared_state = shared_state

    def work(self):
        if not self.questions:
            return False
        method, arguments, answer = self.questions.popleft()
        try:
            if method == link.HEARTBEAT:
                answer.append(self.identity)
            else:
                answer.append(_sent(getattr(self._shared_state, method)(*arguments)))
        except Exception as error:
            answer.append(Raised.of(error))
        return True


class FakeConnection:
    """Like the real one, it takes a coordinator that it has started with it when it goes."""

    session = ("a fake job", "a fake node")
    _identities = itertools.count()

    def __init__(self, world, name, shared_state, timeout):
        self.world = world
        self._name = name
        self._shared_state = shared_state()
        self.coordinator()

    def ask(self, *message):
        return FakeQuestion(self, message)

    def coordinator(self):
        living = self.world.coordinators
        if self._name not in living:
            identity = next(self._identities)
            living[self._name] = FakeCoordinator(identity, _sent(self._shared_state))
            self.world.coordinators_started += 1
            weakref.finalize(self, _end_coordinator, living, self._name, identity)
        return living[self._name]


def _end_coordinator(living, name, identity):
    if name in living and living[name].identity == identity:
        del living[name]


class FakeQuestion:
    def __init__(self, connection, message):
        self._connection = connection
        self._message = message
        self._answer = []
        self._send()

    def is_ready(self):
        self._connection.world.go_on_a_little()
        return bool(self._answer)

    def get(self):
        if not self._answer and self._coordinator is not self._connection.coordinator():
            self._send()
        while not self._answer:
            self._coordinator.work()
        if isinstance(self._answer[0], Raised):
            raise self._answer[0].rebuild()
        return self._answer[0]

    def _send(self):
        self._coordinator = self._connection.coordinator()
        method, *arguments = _sent(self._message)
        self._coordinator.questions.append((method, arguments, self._answer))
