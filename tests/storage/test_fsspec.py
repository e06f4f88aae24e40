"""fsspec and pyarrow against a real S3 server that refuses requests; classes that hide errors."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timezone

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.spec import AbstractBufferedFile
from pyarrow import fs

import raydl
from raydl import sources
from raydl.storage import index_cache, retries
from testbed import s3
from testbed.writers import write_tar
from tests.helpers.support import loader, rows
from tests.storage.remote import INDEXED, epoch, size_of

KINDS = {**INDEXED, "files": sources.ImageFolder}


@pytest.fixture(scope="module")
def port(blobs):
    with s3.serve(blobs.parent) as port:
        yield port


@pytest.fixture
def proxy(port, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    with contextlib.closing(s3.Proxy(port)) as proxy:
        yield proxy


@pytest.mark.parametrize("kind", KINDS)
def test_s3fs_loses_nothing_to_503s_and_cut_connections(blobs, proxy, kind):
    answers = itertools.cycle([s3.SLOW_DOWN, *[None] * 6])
    proxy.refuse = lambda _: next(answers)
    remote = KINDS[kind](f"s3://bucket/{kind}", filesystem=proxy.s3fs())
    made, proxy.cuts_left = loader(remote, 16, on_error="replace"), 3
    assert list(map(rows, made)) == epoch(KINDS[kind](blobs / kind))
    assert made.metrics()["retries"]


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_s3fs_fetches_the_data_once_and_its_indexes_are_cached(blobs, proxy, short_calls, kind):
    wrapped = fs.SubTreeFileSystem("bucket/large", fs.PyFileSystem(fs.FSSpecHandler(proxy.s3fs())))
    KINDS[kind](kind, filesystem=wrapped)
    proxy.bytes_sent = 0
    source = KINDS[kind](kind, filesystem=wrapped)
    assert proxy.bytes_sent < 5000
    made = loader(source, 16)
    proxy.bytes_sent = 0
    list(made)
    assert 0.7 < proxy.bytes_sent / size_of(blobs / "large" / kind) < 1.3


def test_a_listing_that_s3fs_keeps_is_not_believed(proxy, blobs, monkeypatch):
    filesystem = DirFileSystem("bucket", proxy.s3fs())
    assert len(filesystem.ls("tar")) == 3
    filesystem.fs.dircache["bucket/tar"] = filesystem.fs.dircache["bucket/tar"][:1]
    assert len(sources.WebDataset("tar", filesystem=filesystem)) == 240


def issue_token(file, token):
    keys = f"aws_access_key_id={s3.ACCESS_KEY}\naws_secret_access_key={s3.SECRET_KEY}"
    file.with_name("new").write_text(f"[default]\n{keys}\naws_session_token={token}\n")
    file.with_name("new").replace(file)


def read_as_the_token_expires(filesystem, credentials, first):
    source = sources.WebDataset("bucket/tar/000.tar", filesystem=filesystem)
    made = loader(source, 16, readers=raydl.Readers(per_shard=0, timeout=10))
    if first == b"HEAD":
        source._data.files.store.forget()
    issue_token(credentials, "renewed")
    return list(map(rows, made))


@pytest.mark.parametrize("first", [b"GET", b"HEAD"])
@pytest.mark.parametrize("client", ["pyarrow", "s3fs"])
def test_expired_credentials_are_renewed(blobs, proxy, tmp_path, monkeypatch, client, first):
    credentials, refused = tmp_path / "credentials", []

    def refuse(asked):
        if b"short-lived" in asked and "renewed" in credentials.read_text():
            refused.append(asked)
            return s3.EXPIRED

    proxy.refuse = refuse
    issue_token(credentials, "short-lived")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    filesystem = (
        proxy.s3fs(key=None, secret=None)
        if client == "s3fs"
        else fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{proxy.port}", region="us-east-1")
    )
    # A new pyarrow client holds the GIL until requests in flight end, and the proxy needs it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        read = apart.submit(read_as_the_token_expires, filesystem, credentials, first).result()
    assert read == epoch(sources.WebDataset(blobs / "tar/000.tar"))
    assert refused[0].startswith(first)


def test_denied_access_and_missing_files_are_not_retried(proxy, monkeypatch):
    monkeypatch.setattr(retries, "_jitter", None)  # A retry would fail on this.
    with pytest.raises(FileNotFoundError, match="bucket/nothing does not exist"):
        sources.WebDataset("bucket/nothing", filesystem=proxy.s3fs())
    table = sources.Table({"n": [99]}, {"image": "bucket/files/{n}.jpg"}, filesystem=proxy.s3fs())
    with pytest.raises(raydl.SampleError, match="99.jpg does not exist"):
        table[0]
    with pytest.raises(raydl.RaydlError, match="Cannot read bucket/tar"):
        sources.WebDataset("bucket/tar", filesystem=proxy.s3fs(key="wrong"))


class Minimal(AbstractFileSystem):
    """As most are written: fsspec supplies `info`, `find` and `cat_file`, which reads ahead."""

    cachable = False

    def __init__(self, version=lambda status: {"ETag": f'"{status.st_mtime_ns}"'}):
        super().__init__()
        self.version, self.fetched, self.failures = version, 0, iter(())

    def fail_if_due(self):
        if error := next(self.failures, None):
            raise error

    def ls(self, path, detail=True, **options):
        self.fail_if_due()
        return [
            {"name": each.path, "type": "file" if each.is_file() else "directory"}
            | {"size": each.stat().st_size, **self.version(each.stat())}
            for each in os.scandir(path)
        ]

    def _open(self, path, mode="rb", **options):
        if not self.isfile(path):  # Which hides any error.
            raise FileNotFoundError(path)
        return MinimalFile(self, path, mode, **options)


class MinimalFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fail_if_due()
        self.fs.fetched += end - start
        with open(self.path, "rb") as file:
            return os.pread(file.fileno(), end - start, start)


@pytest.mark.parametrize("error", [OSError("503 Slow Down"), ValueError("<html> is not JSON")])
def test_one_error_at_any_moment_loses_no_file(folder, tmp_path, error, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    for name in ("ant", "bee"):
        (tmp_path / name).mkdir()
        shutil.copy(folder / name / "000.jpg", tmp_path / name)
    expected = epoch(sources.ImageFolder(tmp_path))
    for calls in itertools.count():
        filesystem = Minimal()
        filesystem.failures = iter([None] * calls + [error])
        remote = sources.ImageFolder(tmp_path, filesystem=filesystem)
        assert epoch(remote, on_error="replace") == expected
        if list(filesystem.failures):
            break
    assert calls > 8


def test_nothing_is_read_ahead(blobs):
    filesystem = Minimal()
    made = loader(sources.WebDataset(blobs / "tar", filesystem=filesystem), 16)
    filesystem.fetched = 0
    list(made)
    assert 0.7 < filesystem.fetched / size_of(blobs / "tar") < 1.3


@pytest.mark.parametrize(
    "version",
    [
        lambda status: {"ETag": f'"{status.st_mtime_ns}"'},
        lambda status: {"LastModified": datetime.fromtimestamp(status.st_mtime, timezone.utc)},
        lambda status: {
            "updated": datetime.fromtimestamp(status.st_mtime, timezone.utc).isoformat()
        },
        lambda status: {"modificationTime": status.st_mtime_ns // 10**6},
    ],
)
def test_any_kind_of_version_keeps_an_index_until_it_changes(tmp_path, monkeypatch, version):
    path, filesystem = write_tar(tmp_path / "a.tar", [{"cls": 1}]), Minimal(version)
    os.utime(path, (1e9, 1e9))
    sources.WebDataset(path, filesystem=filesystem)
    with monkeypatch.context() as patch:
        patch.setattr(index_cache, "RangeFile", None)  # Scanning would fail.
        first = sources.WebDataset(path, filesystem=filesystem)
    write_tar(path, [{"txt": "b"}])
    assert sources.WebDataset(path, filesystem=filesystem)[0] == {"txt": "b"}
    with pytest.raises(raydl.errors.FileChangedError):
        first[0]
