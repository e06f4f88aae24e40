import pytest

from examples.movies import draw_videos


@pytest.fixture(autouse=True)
def own_indexes(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("indexes")))


@pytest.fixture(scope="session")
def movies(tmp_path_factory):
    """16 videos of 20 to 39 frames, in four classes."""
    return draw_videos(tmp_path_factory.mktemp("movies"), 4)
