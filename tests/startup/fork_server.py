"""Runs the tests' Python programs in forks of one process that has imported the large libraries.

A Ray Train job starts a dozen processes, and each would spend 1 to 8 seconds on imports. Such a
process calls `fork_client` as it starts. The fork gets its command, environment, folder, files and
namespaces, and each of the two ends when the other does. raydl itself is always imported afresh.
"""

import atexit
import contextlib
import copy
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import struct
import sys
from fcntl import F_DUPFD, fcntl
from importlib.metadata import version

PRELOADED = [
    "ray",
    "ray._private.runtime_env.agent.runtime_env_agent",
    "ray._private.workers.default_worker",
    "ray.dashboard.agent",
    "ray.dashboard.modules.job.job_agent",
    "ray.dashboard.modules.reporter.reporter_agent",
    "ray.train.torch",
    "ray.train.v2._internal.execution.controller.controller",
    "ray.tune",
    "pyarrow.csv",
    "pyarrow.json",
    "pyarrow.parquet",
    "torch._dynamo",  # Every optimizer imports it.
    "torch.distributed.run",
    "torchvision",
    "transformers.trainer",
    "lightning",
]
# Ray 2.51 reads its job's ID and seeds its own IDs when it is imported, which a fork would inherit.
if tuple(map(int, version("ray").split(".")[:2])) < (2, 61):
    PRELOADED = [name for name in PRELOADED if not name.startswith("ray")]
# raydl looks for these packages in `sys.modules`, so a fork must not have them there until it
# imports them. Each one comes with the packages that it would import.
HIDDEN = {
    "PIL": [],
    "torch": [],
    "datasets": [],
    "torchvision": ["torch", "PIL"],
    "ray.train.torch": ["torch"],
    "accelerate": ["torch"],
    "transformers": ["torch", "torchvision", "PIL", "accelerate", "datasets"],
    "lightning": ["torch"],
}
# raydl waits for the import of these, so they must come back through the import system.
WATCHED = ["accelerate.accelerator", "lightning.pytorch.trainer.trainer", "transformers.trainer"]
_NAMESPACES = ["user", "net", "uts", "pid", "mnt"]  # Those of testbed/hosts.py, in joining order.
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


class HiddenPackages:
    """An importer that takes packages out of `sys.modules`, and puts them back when imported."""

    def __init__(self):
        self._modules = {}
        for package in HIDDEN:
            names = [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]
            self._modules[package] = {name: sys.modules.pop(name) for name in names}
        for name in WATCHED:
            self._modules[name] = {name: self._modules[name.partition(".")[0]].pop(name)}

    def find_spec(self, name, path=None, target=None):
        if not self._modules.get(name):
            return None
        spec = copy.copy(self._modules[name][name].__spec__)
        spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, placeholder):
        name = placeholder.__name__
        for package in HIDDEN.get(name, []):
            if self._modules[package]:
                importlib.import_module(package)
        sys.modules.update(self._modules[name])
        for watched in WATCHED:
            if watched.startswith(f"{name}."):
                importlib.import_module(watched)


def main():
    _die_with_parent()
    exit_code = 1
    # It runs after all other exit handlers, and spares each fork a second of unloading libraries.
    atexit.register(lambda: os._exit(exit_code))
    original_path = list(sys.path)
    for name in PRELOADED:
        importlib.import_module(name)
    vendored = [folder for folder in sys.path if folder not in original_path]
    reseed = [sys.modules["numpy"].random.seed, sys.modules["torch"].default_generator.seed]
    sys.meta_path.insert(0, HiddenPackages())
    gc.freeze()  # Or a fork's first collection would copy every page.
    print("ready")

    client = _accept_in_a_fork(socket.socket(fileno=os.dup(0)))
    message, received, _, _ = socket.recv_fds(client, 1 << 20, maxfds=64)
    request = json.loads(message)
    _join_namespaces(client)
    _continue_in_a_supervised_fork(client, received)

    _renumber(received, request["descriptors"])
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = [*vendored, *request["import_path"]]
    for seed in reseed:
        seed()
    try:
        _run(request["command"])
        exit_code = 0
    except SystemExit as request_to_exit:
        if not isinstance(request_to_exit.code, int | None):
            raise
        exit_code = request_to_exit.code or 0


def _accept_in_a_fork(listener):
    """Returns once for each client, in a new process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    with listener:
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
            client.close()


def _join_namespaces(client):
    credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, _, _ = struct.unpack("3i", credentials)
    with contextlib.ExitStack() as stack:
        theirs = [
            stack.enter_context(open(f"/proc/{pid}/ns/{kind}"))
            for kind in _NAMESPACES
            if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")
        ]
        for namespace in theirs:
            if _libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"Cannot join {namespace.name}")


def _continue_in_a_supervised_fork(client, received):
    """Returns in a new process. This one reports its exit code, or kills it if the client goes."""
    _die_with_parent()
    program = os.fork()
    if program == 0:
        _die_with_parent()
        os.setsid()  # Ray kills a worker's whole process group.
        client.close()
        return

    def report_if_ended(*_):
        pid, status = os.waitpid(program, os.WNOHANG)
        if pid:
            with contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(status))
            os._exit(0)

    for descriptor in received:
        os.close(descriptor)
    signal.signal(signal.SIGCHLD, report_if_ended)
    report_if_ended()
    client.recv(1)
    os.kill(program, signal.SIGKILL)
    while True:
        signal.pause()


def _die_with_parent():
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _renumber(descriptors, numbers):
    """Gives the open files the numbers that they have in the client."""
    out_of_the_way = [fcntl(descriptor, F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run(command):
    if command[0] == "-m":
        sys.argv[:] = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = command
        sys.path.insert(0, os.path.dirname(command[0]))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main()
