"""A Ray cluster whose nodes each have their own address, processes, /dev/shm and mounts.

The hosts are Linux namespaces, joined by veth pairs to a bridge in the head's. No route leads out.
All lie within the head's process namespace, so the kernel removes everything when that ends.
"""

import contextlib
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from cluster.loopback import confine

Result = TypeVar("Result")

_SUBNET = "192.0.2"  # Reserved for documentation, so it is nobody's.
_HEAD = f"{_SUBNET}.1"
_EACH_NODE: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 500 << 20}
# A silent node is dead after about 8 seconds, where Ray's defaults take a minute.
_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_timeout_ms": 1000,
    "health_check_failure_threshold": 6,
}
_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_TMPDIR": "/dev/shm", "GLOO_SOCKET_IFNAME": "eth0"}
_NAMESPACES = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def _isolated(*command: str) -> list[str]:
    """The command in new namespaces, which end with the process that starts it."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    # The shell stays as process 1, which must reap orphans.
    script = 'mount -t tmpfs shm /dev/shm && ip link set lo up && "$@"; exit $?'
    unshare = ["unshare", *as_root, *_NAMESPACES, "sh", "-c", script, "sh"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, *command]


def _calling(function: Callable[..., None], *arguments: object) -> list[str]:
    name = function.__name__
    return [sys.executable, "-c", f"from {__name__} import {name}; {name}(*{arguments!r})"]


def obstacle() -> str | None:
    """Why this machine cannot make hosts."""
    for tool in ("ip", "setpriv", "unshare"):
        if not shutil.which(tool):
            return f"{tool} is not installed"
    links = "ip link add name eth0 type bridge && ip link add name one type veth peer name two"
    trial = subprocess.run(_isolated("sh", "-c", links), capture_output=True, text=True)
    return f"namespaces are not allowed: {trial.stderr.strip()}" if trial.returncode else None


def _ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def _wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} seconds for {what}.")
        time.sleep(0.1)


@dataclass
class Host:
    name: str  # Its host name, and the name of its port on the bridge.
    address: str
    process: subprocess.Popen[str]
    node_id: str = ""

    def node(self) -> dict[str, Any] | None:
        """Its entry in `ray.nodes()`, while Ray takes it to be alive."""
        import ray

        own = (node for node in ray.nodes() if node["NodeManagerAddress"] == self.address)
        return next((node for node in own if node["Alive"]), None)

    def disconnect(self) -> None:
        """Packets are dropped from now on, and neither side is told."""
        _ip(f"link set {self.name} nomaster")

    def reconnect(self) -> None:
        _ip(f"link set {self.name} master eth0")

    def vanish(self) -> None:
        """As in a power cut: its peers' sockets stay open."""
        self.disconnect()
        self.process.kill()
        self.process.wait()

    def bytes_sent(self) -> int:
        """All that has left its interface, headers included."""
        (link,) = json.loads(_ip(f"-json -statistics link show {self.name}"))
        return link["stats64"]["rx"]["bytes"]


class Hosts:
    """The cluster as seen from its head, where this process is Ray's driver."""

    def __init__(self) -> None:
        import ray

        self._hosts: list[Host] = []
        self._numbers = iter(range(2, 255))  # A dead host's address is never used again.
        # A bridge without an address of its own takes that of a port, which may go.
        _ip("link add name eth0 address 02:00:00:00:00:01 type bridge")
        _ip(f"address add {_HEAD}/24 dev eth0")
        _ip("link set eth0 up")
        # A bridge with no port up has no carrier.
        _ip("link add name anchor master eth0 up type veth peer name anchored")
        _ip("link set anchored up")
        ray.init(
            "local",
            **_EACH_NODE,
            include_dashboard=False,
            _system_config=_HEALTH_CHECKS,
            _node_ip_address=_HEAD,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        self._gcs = ray.get_runtime_context().gcs_address

    def add(
        self, count: int, resources: Mapping[str, float] = {}, lacking: Sequence[Path] = ()
    ) -> list[Host]:
        """New nodes, on which the folders in `lacking` are empty mount points."""
        added = [self._boot(resources, lacking) for _ in range(count)]
        for host in added:
            _wait_until(host.node, f"{host.name} to join")
            host.node_id = (host.node() or {})["NodeID"]
        return added

    def clear(self) -> None:
        """Leave only the head."""
        import ray

        hosts, self._hosts = self._hosts, []
        for host in hosts:
            if host.process.poll() is None:
                host.reconnect()  # So that its sockets are seen to close.
                host.process.kill()
                host.process.wait()
        _wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, "the nodes to go")

    def _boot(self, resources: Mapping[str, float], lacking: Sequence[Path]) -> Host:
        number = next(self._numbers)
        name, address = f"host{number}", f"{_SUBNET}.{number}"
        start = _calling(_join, self._gcs, address, dict(resources))
        steps = [
            "echo && read -r _",  # The head makes the link in between.
            f"echo {name} >/proc/sys/kernel/hostname",
            f"ip address add {address}/24 dev eth0 && ip link set eth0 up",
            *(f"mount -t tmpfs empty {shlex.quote(str(folder))}" for folder in lacking),
            f"{shlex.join(start)} >/dev/null",
        ]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(_isolated("sh", "-c", " && ".join(steps)), text=True, **pipes)
        assert process.stdin and process.stdout
        with process.stdin, process.stdout:
            process.stdout.readline()
            _ip(f"link add name {name} master eth0 up type veth peer name eth0 netns {process.pid}")
            process.stdin.write("\n")
        self._hosts.append(Host(name, address, process))
        return self._hosts[-1]


class Head:
    """Runs functions on the head, since this process is on no host and may have another Ray."""

    def __init__(self, connection: Connection, process: subprocess.Popen[bytes]) -> None:
        self._connection, self._process = connection, process

    def run(self, job: Callable[[Hosts], Result], seconds: float = 400) -> Result:
        """The hosts that `job` adds are removed after it. If it overruns, so is the head."""
        from ray import cloudpickle

        self._connection.send_bytes(cloudpickle.dumps(job))
        if not self._connection.poll(seconds):
            self._process.kill()
            raise TimeoutError(f"The job took more than {seconds} seconds.")
        result, failure = self._connection.recv()
        if failure:
            raise RuntimeError(f"On the head:\n{failure}")
        return result


@contextlib.contextmanager
def start_head() -> Iterator[Head]:
    confine()  # Every node inherits its settings.
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            _isolated(*_calling(_serve, theirs.fileno())),
            cwd=Path(__file__).parent.parent,
            env={**os.environ, **_ENVIRONMENT},
            pass_fds=[theirs.fileno()],
        )
    try:
        yield Head(ours, process)
    finally:
        process.kill()
        process.wait()
        ours.close()


def _serve(descriptor: int) -> None:
    connection, hosts = Connection(descriptor), Hosts()
    while True:
        try:
            outcome = connection.recv()(hosts), None
        except EOFError:
            return
        except Exception:
            outcome = None, traceback.format_exc()
        hosts.clear()
        connection.send(outcome)


def _join(gcs: str, address: str, resources: dict[str, float]) -> None:
    """`ray start` refuses to join a cluster under the settings of `confine`."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=gcs,
        node_ip_address=address,
        resources=resources,
        include_log_monitor=False,
        **_EACH_NODE,
    )
    Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    signal.pause()
