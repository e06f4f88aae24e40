import pytest

from tests.helpers.fakes import World


@pytest.fixture
def world(monkeypatch):
    """With this, readers, coordinators and time are fakes in this process."""
    return World(monkeypatch)
