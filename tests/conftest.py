import logging
import os

import pytest
from hypothesis import settings

from cluster.loopback import confine
from tests.support import REPOSITORY, write_photos

confine()
os.environ["PYTHONPATH"] = str(REPOSITORY)  # Actors import the tests' own classes.
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests. Two Train workers take every CPU that it has."""
    import ray

    ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """26 JPEGs of differing sizes in three classes."""
    return write_photos(tmp_path_factory.mktemp("photos"), {"ant": 12, "bee": 9, "cat": 5})


@pytest.fixture(scope="session")
def photos(folder):
    from raydl import sources

    return sources.ImageFolder(folder)
