import os

import numpy as np
import pytest

from testbed import http
from testbed.writers import write_all


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """240 samples of 1 to 30 kB that do not compress, in three files of each format."""
    root, chance = tmp_path_factory.mktemp("blobs") / "bucket", np.random.default_rng(0)
    sizes = chance.integers(1000, 30_000, 240)
    samples = [{"image": chance.bytes(size), "label": n} for n, size in enumerate(sizes)]
    write_all(root, samples, files=3, rows_a_group=8)
    write_all(root / "large", samples * 5, files=3, rows_a_group=8)  # For counting bytes.
    (root / "files").mkdir()
    for number, sample in enumerate(samples[:40]):
        (root / f"files/{number}.jpg").write_bytes(sample["image"])
    for path in root.rglob("*.*"):  # A file that has only just been written is not cached.
        os.utime(path, (1.7e9, 1.7e9))
    return root


@pytest.fixture
def short_calls(monkeypatch):
    """Or how far a loader reads into its next epoch would depend on the machine's speed."""
    monkeypatch.setattr("raydl.runtime.group_size._BYTES_A_CALL", 1)


@pytest.fixture
def web(blobs):
    with http.Server(blobs) as server:
        yield server


@pytest.fixture
def own_web(tmp_path):
    """Serves the test's own folder."""
    with http.Server(tmp_path) as server:
        yield server


@pytest.fixture(autouse=True)
def own_indexes(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("indexes")))
