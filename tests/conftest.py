import logging
import os

import pytest
from hypothesis import settings

import tests
from cluster.loopback import confine
from testbed.programs import MissingProgram
from tests.helpers.support import REPOSITORY, write_photos

confine()
os.environ.update(
    PYTHONPATH=os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "tests/startup")]),
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",  # Two test processes share the cores, and idle threads would spin.
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",  # Each report waits for the next check.
)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames or item.get_closest_marker("slow"):
            item.add_marker("ray")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgram):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), None, f"Skipped: {call.excinfo.value}")
    return report


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    """One Ray for all tests, which may add nodes. Two Train workers take every CPU that it has."""
    assert pytestconfig.option.markexpr != "not ray", "This test needs the mark `ray`."
    import ray
    from ray.cluster_utils import Cluster

    ray.cloudpickle.register_pickle_by_value(tests)  # Or each actor would import pytest and torch.
    notice_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    notice_soon["metrics_report_interval_ms"] = 2000
    head = {"num_cpus": 2, "object_store_memory": 1 << 30, "include_dashboard": False}
    nodes = Cluster(True, head_node_args={**head, "_system_config": notice_soon})
    ray.init(nodes.address, logging_level=logging.ERROR, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """26 JPEGs of differing sizes in three classes."""
    return write_photos(tmp_path_factory.mktemp("photos"), {"ant": 12, "bee": 9, "cat": 5})


@pytest.fixture(scope="session")
def photos(folder):
    from raydl import sources

    return sources.ImageFolder(folder)
