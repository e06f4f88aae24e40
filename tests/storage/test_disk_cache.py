"""Remote bytes on the node's disk. The server counts what is fetched."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

import raydl
from raydl import sources
from raydl.storage import listing
from raydl.storage.disk_cache import DiskCache, folder, segment
from raydl.storage.stores import Entry, Locator
from raydl.storage.stores.base import as_modified
from testbed.writers import write_tar
from tests.helpers.support import REPOSITORY, loader, rows
from tests.storage.remote import INDEXED, epoch, named_files, shards_of, size_of, stream

OLD = (1e9, 1e9)


@pytest.fixture
def parent(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def cached(parent, size="50MB", per_shard=0):
    return raydl.Readers(per_shard=per_shard, disk_cache=size, disk_cache_dir=parent)


def segments(parent):
    return sorted(parent.glob("*/*/*.*"))


def disk_used(parent):
    return sum(max(p.stat().st_size, 512 * p.stat().st_blocks) for p in parent.rglob("*"))


def fetched(server, made, expected):
    """The bytes that the server sends for an epoch, which must give the expected batches."""
    server.sent.clear()
    assert list(map(rows, made)) == list(map(rows, expected))
    return server.bytes_sent


class Blob:
    """A served file of random bytes."""

    def __init__(self, server, name, size):
        self.data = np.random.default_rng(list(name.encode())).bytes(size)
        (server.root / name).write_bytes(self.data)
        self.url = server.url(name)
        self.store, path = Locator()(self.url)
        self.entry, self._server = self.store.stat(path), server

    def fetched(self, cache, offset=0, length=None):
        self._server.sent.clear()
        stop = None if length is None else offset + length
        assert cache.read(self.store, self.entry, offset, length) == self.data[offset:stop]
        return self._server.bytes_sent


@pytest.mark.parametrize("kind", [*INDEXED, "stream", "files"])
def test_a_second_epoch_and_a_later_job_fetch_under_a_hundredth(blobs, web, parent, kind):
    build = {**INDEXED, "stream": stream, "files": named_files}[kind]
    name = kind.replace("stream", "tar")
    path, size = name if kind == "files" else shards_of(name), size_of(blobs / name)
    made, plain = (
        loader(build(web.url(path)), 16, readers=cached(parent)),
        loader(build(blobs / path), 16),
    )
    assert 0.3 < fetched(web, made, plain) / size < 1.3
    assert fetched(web, made, plain) / size < 0.01
    assert made.metrics()["disk_cache_hit_bytes"] and made.metrics()["disk_cache_miss_bytes"]
    assert "Disk cache" in made.stats()

    web.signature = "new"
    signed = (
        sources.Table({"n": range(40)}, files={"image": web.url("files/{n}.jpg?Signature=new")})
        if kind == "files"
        else build(web.url(path + "?Signature=new"))
    )
    later = loader(signed, 8, seed=5, readers=cached(parent))
    assert fetched(web, later, loader(build(blobs / path), 8, seed=5)) / size < 0.01
    assert later.metrics()["disk_cache_miss_bytes"] == 0


def test_a_file_whose_listing_gives_no_time_is_cached(own_web, parent):
    blob, cache = Blob(own_web, "a.bin", 9000), DiskCache(parent, 1 << 20)
    blob.entry = blob.entry._replace(modified=0)
    os.utime(own_web.root / "a.bin", OLD)
    assert blob.fetched(cache) >= 9000 and blob.fetched(cache) == 0


def test_reader_actors_share_it(cluster, blobs, web, parent):
    remote, plain = (sources.WebDataset(p) for p in (web.url(shards_of("tar")), blobs / "tar"))
    with loader(remote, 16, readers=cached(parent, per_shard=2)) as made:
        local = loader(plain, 16)
        fetched(web, made, local)
        assert fetched(web, made, local) < 0.01 * size_of(blobs / "tar")
        assert made.metrics()["disk_cache_hit_bytes"] > 0.7 * size_of(blobs / "tar")


def test_another_node_uses_it_for_a_file_system_with_times_of_its_own(blobs, parent, monkeypatch):
    source = sources.ImageFolder(blobs / "files", filesystem=fs.LocalFileSystem())
    monkeypatch.setattr(listing, "_HOST", "elsewhere")
    for _ in range(2):
        made = loader(source, 16, readers=cached(parent))
        assert list(map(rows, made)) == epoch(source)
    assert made.metrics()["disk_cache_miss_bytes"] == 0 < made.metrics()["disk_cache_hit_bytes"]


@pytest.mark.parametrize("size", [2_000_000, 5_000_000, 20_000_000])
def test_any_range_is_right_whatever_is_held(own_web, parent, size):
    blob, cache = Blob(own_web, "a", 9_000_001), DiskCache(parent, size)
    chance = np.random.default_rng(0)
    for _ in range(150):
        near = int(chance.choice([0, segment.SEGMENT, 2 * segment.SEGMENT, len(blob.data)]))
        ends = (near + chance.integers(-60_000, 60_000, 2)).clip(0, len(blob.data))
        start, stop = sorted(ends.tolist())
        assert cache.get(blob.store, blob.entry, start, stop - start) in (
            None,
            blob.data[start:stop],
        )
        blob.fetched(cache, start, stop - start)
    blob.fetched(cache)
    assert disk_used(parent) <= size


@pytest.mark.parametrize("version", ["ETag", "Last-Modified", None])
def test_a_file_that_is_written_again_is_fetched_again(own_web, tmp_path, parent, version):
    own_web.version = version
    table = sources.Table({"name": ["a"]}, files={"file": own_web.url("{name}.tar")})
    for label in (1, 2):
        path = write_tar(tmp_path / "a.tar", [{"cls": label}])
        os.utime(path, (1e9 + label, 1e9 + label))
        made = loader(sources.WebDataset(own_web.url("a.tar")), 1, readers=cached(parent))
        assert [batch["cls"].item() for batch in made] == [label]
        named = loader(table, 1, readers=cached(parent))
        assert [batch["file"] for batch in named] == [[path.read_bytes()]]
    assert len(segments(parent)) == (2 if version else 0)


@pytest.mark.parametrize(
    "inside",
    [
        lambda root: DirFileSystem(str(root), LocalFileSystem()),
        lambda root: fs.SubTreeFileSystem(str(root), fs.LocalFileSystem()),
    ],
)
def test_stores_whose_files_look_alike_are_kept_apart(tmp_path, parent, inside):
    for label in (1, 2):
        os.utime(write_tar(tmp_path / f"{label}/a.tar", [{"cls": label}]), OLD)
        source = sources.WebDataset("a.tar", filesystem=inside(tmp_path / str(label)))
        assert next(iter(loader(source, 1, readers=cached(parent))))["cls"] == label
    assert len(segments(parent)) == 2


def test_data_that_does_not_fit_keeps_a_steady_share_and_then_makes_way(own_web, parent):
    blobs = [Blob(own_web, f"a{n}", 100_000) for n in range(30)]
    caches = [DiskCache(parent, 1_100_000) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda b, cache: cache.read(b.store, b.entry, 0, None), blobs, caches * 8))
    for cache in caches[:2]:
        assert sum(blob.fetched(cache) for blob in blobs) == 2_000_000
    assert disk_used(parent) <= 1_100_000

    for age, path in enumerate(held := segments(parent)):
        os.utime(path, (1e9 - age, 1e9 - age))
    later, others = (
        DiskCache(parent, 1_100_000),
        [Blob(own_web, f"b{n}", 100_000) for n in range(4)],
    )
    assert [sum(blob.fetched(later) for blob in others) for _ in range(2)] == [400_000, 0]
    assert [path.exists() for path in held] == [True] * 6 + [False] * 4
    assert disk_used(parent) <= 1_100_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-3] + b"???",
        lambda data: data[:9000],
        lambda data: b"",
        lambda data: data[4096:8192] + data[:4096] + data[8192:-24] + data[-16:-8] + data[-24:-16],
    ],
)
def test_damage_is_fetched_again_and_mended(own_web, parent, damage):
    blob, cache = Blob(own_web, "a", 3 * 4096), DiskCache(parent, 10**6)
    blob.fetched(cache)
    (path,) = segments(parent)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(blob.store, blob.entry, 0, None) is None
    assert blob.fetched(cache) > 0 == blob.fetched(cache)


def test_a_damaged_total_or_a_removed_folder_is_put_right(own_web, parent):
    first, second = (Blob(own_web, name, 600_000) for name in "ab")
    cache = DiskCache(parent, 10**6)
    first.fetched(cache)
    next(parent.glob("*/*/total")).write_bytes(bytes(16))
    second.fetched(cache)
    assert len(segments(parent)) == 1
    shutil.rmtree(parent)
    assert second.fetched(cache) > 0 == second.fetched(cache)


KILLED = """
import os, signal, sys, resource
from raydl.storage.disk_cache import DiskCache
from raydl.storage.stores import Locator

store, path = Locator()(sys.argv[1])
cache, entry = DiskCache(sys.argv[2], 10**6), store.stat(path)
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (entry.size + 100,) * 2)  # Amid the checksums.
cache.read(store, entry, 0, None)
"""


def test_a_kill_in_the_middle_of_a_write(own_web, parent):
    blob = Blob(own_web, "a", 600_000)
    ended = subprocess.run([sys.executable, "-B", "-c", KILLED, blob.url, parent], cwd=REPOSITORY)
    assert ended.returncode == -signal.SIGKILL
    cache = DiskCache(parent, 10**6)
    assert blob.fetched(cache) == 600_000 - 12 * 4096
    assert blob.fetched(cache) == 0


def test_a_frozen_holder_of_the_lock_stops_nobody(own_web, parent, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    first, second = (Blob(own_web, name, 5000) for name in "ab")
    first.fetched(cache := DiskCache(parent, 10**6))
    with next(parent.glob("*/*/total")).open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert (second.fetched(cache), first.fetched(cache)) == (5000, 0)
    assert len(segments(parent)) == 1


@pytest.fixture
def small_disk(parent):
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", parent])
    if mount.returncode:
        pytest.skip("needs the right to mount a file system")
    yield parent
    subprocess.run(["umount", "--lazy", parent], check=True)


def test_a_disk_that_fills_up(own_web, small_disk, caplog):
    first, second = (Blob(own_web, name, 600_000) for name in "ab")
    cache = DiskCache(small_disk, 10**9)
    first.fetched(cache, 0, 400_000)
    second.fetched(cache)
    assert len(segments(small_disk)) == 1  # The second would have left no room.
    with pytest.raises(OSError) as caught:
        (small_disk / "checkpoint").write_bytes(bytes(10**6))
    assert caught.value.errno == errno.ENOSPC
    for own in (cache, DiskCache(small_disk, 10**9)):
        assert 0 < first.fetched(own) < 200_000
    assert "Cannot write to the disk cache" in caplog.text


def test_files_are_private(own_web, parent):
    (parent / f"raydl-{os.geteuid()}").mkdir(0o755)
    Blob(own_web, "a", 5000).fetched(DiskCache(parent, 10**6))
    assert {stat.S_IMODE(path.stat().st_mode) for path in parent.rglob("*")} == {0o700, 0o600}


def test_a_folder_that_is_not_the_users_own_is_refused(blobs, parent, tmp_path):
    (parent / f"raydl-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(raydl.errors.CacheError, match="is a link.*disk_cache_dir"):
        epoch(sources.WebDataset(blobs / "tar"), readers=cached(parent))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_cache": 200}, "Give a unit"),
        ({"disk_cache": True}, "disk_cache must be a size"),
        ({"disk_cache_dir": "here"}, "needs a size"),
        ({"disk_cache": "1GB", "disk_cache_dir": 5}, "must be a path"),
        ({"disk_cache": "1GB", "disk_cache_dir": "s3://a"}, "a folder on each node"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(raydl.RaydlError, match=message):
        raydl.Readers(**options)


def test_format_1_is_still_read(parent):
    private = parent / f"raydl-{os.geteuid()}"
    shutil.copytree(REPOSITORY / "tests/fixtures/disk_cache_v1", private / "remote-v1")
    store, path = Locator()("https://example.invalid/a.bin?part=1&Signature=any")
    data = DiskCache(parent, 10**6).get(
        store, Entry(path, 5120, as_modified('"v1"', None)), 0, None
    )
    assert data == bytes(range(256)) * 20
