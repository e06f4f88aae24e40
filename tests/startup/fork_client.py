"""Hands a starting Python process's program to the fork server, and stands in for it until it ends.

Ray's own programs and `python -m` are handed over. `python -c` always runs in a fresh process.
"""

import os
import sys

ADDRESS_VARIABLE = "RAYDL_TEST_FORK_SERVER"  # Where it is empty or unset, nothing is handed over.
_RAY_PROGRAMS = (
    "ray/_private/log_monitor.py",
    "ray/_private/runtime_env/agent/main.py",
    "ray/_private/workers/default_worker.py",
    "ray/_private/workers/setup_worker.py",
    "ray/autoscaler/_private/monitor.py",
    "ray/autoscaler/v2/monitor.py",
    "ray/dashboard/agent.py",
)
_MODULES = ("examples.", "tests.", "cluster.", "torch.distributed.run")


def hand_over():
    """Returns only if this process has to run its program itself."""
    address = os.environ.get(ADDRESS_VARIABLE)
    command = sys.orig_argv[1:]
    if command[:1] == ["-u"]:  # No fork buffers its output.
        del command[0]
    if address and _is_for_the_server(command):
        _exit_with(_run_on_server(address, command))


def _is_for_the_server(command):
    match command:
        case ["-m", module, *_]:
            return module.startswith(_MODULES)
        case [script, *_]:
            return script.endswith(_RAY_PROGRAMS)
    return False


def _run_on_server(address, command):
    """Returns the program's exit code, which is negative if a signal ended it."""
    import json
    import socket

    listed = map(int, os.listdir("/proc/self/fd"))
    descriptors = [number for number in listed if os.path.exists(f"/proc/self/fd/{number}")]
    request = {
        "command": command,
        "descriptors": descriptors,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "import_path": sys.path,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps(request).encode()], descriptors)
        return int(server.recv(16) or 1)


def _exit_with(code):
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)
