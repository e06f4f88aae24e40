import gc
import logging
import math
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import tests
from cluster.loopback import confine
from testbed.programs import MissingProgram
from tests.helpers.support import REPOSITORY, write_photos
from tests.startup import fork_client

confine()
os.environ.update(
    PYTHONPATH=os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "tests/startup")]),
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",  # Two test processes share the cores, and idle threads would spin.
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1",  # Each report waits for the next check.
    RAY_enable_pipe_based_agent_to_parent_health_check="1",  # A forked agent has another parent.
    RAY_worker_niceness="0",  # Or the other test process would starve the workers.
)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seconds = Counter()  # A guess for each file.
    for item in items:
        is_slow = item.get_closest_marker("slow")
        if is_slow or "cluster" in item.fixturenames:
            item.add_marker("ray")
            item.fixturenames.insert(0, "fork_server")
            seconds[item.path] += 10 if is_slow else 1
    if "PYTEST_XDIST_WORKER" in os.environ:  # Long files first, so that all processes end together.
        items.sort(key=lambda item: -seconds[item.path])


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go over all the imported libraries.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgram):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), None, f"Skipped: {call.excinfo.value}")
    return report


@pytest.fixture(scope="session")
def fork_server():
    """Spares Ray's workers and `python -m` programs their imports. See startup/fork_server.py."""
    if torch.cuda.is_available():  # Some imports would start CUDA, which no fork can then use.
        yield
        return
    address = str(Path.home() / f"forks-{os.getpid()}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-u", REPOSITORY / "tests/startup/fork_server.py"]
        server = subprocess.Popen(command, stdin=listener, stdout=subprocess.PIPE)
    with server, pytest.MonkeyPatch.context() as patch:
        assert b"ready\n" in server.stdout  # Ray would not wait that long for its agents.
        patch.setenv(fork_client.ADDRESS_VARIABLE, address)
        yield
        server.kill()


@pytest.fixture(scope="session")
def cluster(pytestconfig, fork_server):
    """One Ray for all tests, which may add nodes. Two Train workers take every CPU that it has."""
    assert pytestconfig.option.markexpr != "not ray", "This test needs the mark `ray`."
    import ray
    from ray.cluster_utils import Cluster

    from raydl.runtime.pools import processes

    processes.SECONDS_TO_A_SPARE = math.inf  # Or a test's actors would depend on its speed.
    ray.cloudpickle.register_pickle_by_value(tests)  # Or each actor would import pytest and torch.
    notice_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    notice_soon["metrics_report_interval_ms"] = 2000
    head = {"num_cpus": 2, "object_store_memory": 1 << 30, "include_dashboard": False}
    head["include_log_monitor"] = False  # It would poll the logs of every worker there ever was.
    with pytest.MonkeyPatch.context() as patch:
        # Ray Train asks a dashboard whether its controller lives, and removes its workers if not.
        # This Ray has none, and that of another test process would say no.
        patch.setenv("RAY_API_SERVER_ADDRESS", "disabled://")
        nodes = Cluster(True, head_node_args={**head, "_system_config": notice_soon})
    ray.init(nodes.address, logging_level=logging.ERROR, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture
def fresh_readers(monkeypatch):
    """Reader actors start as they do for users, without the fork server's imports."""
    from raydl.runtime import cluster

    options = cluster.reader_options
    unforked = {"runtime_env": {"env_vars": {fork_client.ADDRESS_VARIABLE: ""}}}
    monkeypatch.setattr(cluster, "reader_options", lambda readers: options(readers) | unforked)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """26 JPEGs of differing sizes in three classes."""
    return write_photos(tmp_path_factory.mktemp("photos"), {"ant": 12, "bee": 9, "cat": 5})


@pytest.fixture(scope="session")
def photos(folder):
    from raydl import sources

    return sources.ImageFolder(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hugging Face Hub, to which `hf://` and the Hub's own client lead."""
    from huggingface_hub import constants, file_download

    from testbed.hub import Hub

    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        # The library makes this from its endpoint when it is imported.
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
        assert downloads.startswith(hub.endpoint)
        for module in (constants, file_download):  # In old versions, the second has its own copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", downloads, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
