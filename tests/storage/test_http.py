"""Against an HTTP server that misbehaves."""

import json
import os
import pickle
import shutil
import ssl
import subprocess
import time
import traceback

import numpy as np
import pytest
import urllib3
from fsspec.implementations.http import HTTPFileSystem

import raydl
from examples.scenes import draw_coco
from raydl import samplers, sources
from raydl.errors import FileChangedError, StorageError
from raydl.formats import opening
from raydl.storage import retries
from raydl.storage.stores import http as http_store
from testbed import http
from testbed.writers import write_tar
from tests.helpers.support import loader, rows
from tests.storage.remote import INDEXED, epoch, named_files, shards_of, size_of, stream

FAULTS = [503, "drop", None, "truncate", 429, None, 500, "truncate", 408, None]
PLAIN_SERVERS = {
    "no ranges": {"ranges": False},
    "chunked": {"ranges": False, "framing": "chunked"},
    "no length": {"ranges": False, "framing": "close"},
    "gzip": {"gzip": True},
}
both_clients = pytest.mark.parametrize(
    "filesystem", [None, HTTPFileSystem()], ids=["own", "fsspec"]
)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


@both_clients
@pytest.mark.parametrize("kind", INDEXED)
def test_faults_change_no_batch_or_state(blobs, web, kind, filesystem):
    web.faults += [503, "drop", 502, 503, 503]
    remote = INDEXED[kind](web.url(shards_of(kind)), filesystem=filesystem)
    local, made = INDEXED[kind](blobs / kind), loader(remote, 16, on_error="replace")
    web.faults += FAULTS
    assert list(map(rows, made)) == epoch(local)
    assert not web.faults and made.metrics()["retries"]
    assert loader(remote, 16).state_dict() == loader(local, 16).state_dict()


@pytest.mark.parametrize("server", [{}, *PLAIN_SERVERS.values()], ids=["ranges", *PLAIN_SERVERS])
@pytest.mark.parametrize("kind", ["tar", "parquet", "files"])
def test_streams_and_whole_files_need_nothing_of_a_server(blobs, web, kind, server):
    vars(web).update(server)
    build, path = (named_files, kind) if kind == "files" else (stream, shards_of(kind))
    web.faults += FAULTS
    remote = pickle.loads(pickle.dumps(build(web.url(path))))
    web.faults += FAULTS
    assert epoch(remote, on_error="replace") == epoch(build(blobs / path))
    assert 429 not in web.faults  # Three downloads may be over before the later ones.


def test_a_stream_without_ranges_downloads_each_file_once(blobs, web, monkeypatch):
    monkeypatch.setattr(opening, "_BYTES_A_REMOTE_READ", 100_000)
    web.ranges = False
    made = loader(stream(web.url(shards_of("tar"))), 16)
    web.sent.clear()
    assert list(map(rows, made)) == epoch(stream(blobs / "tar"))
    assert web.bytes_sent == size_of(blobs / "tar")


@pytest.mark.parametrize("kind", [*INDEXED, "tokens"])
def test_indexed_sources_say_that_they_need_ranges(web, kind):
    web.ranges = False
    build = INDEXED.get(kind, lambda path: sources.Tokens(path, 4, "uint8"))
    with pytest.raises(raydl.errors.ArgumentError, match="000.* sends only whole files.*Stream"):
        build(web.url(shards_of(kind.replace("tokens", "tar"))))


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_shuffle_fetches_the_data_once_over_few_connections(blobs, web, short_calls, kind):
    sampler = raydl.samplers.Blocks(shuffle_buffer=32) if kind == "parquet" else None
    made = loader(INDEXED[kind](web.url(f"large/{shards_of(kind)}")), 16, sampler=sampler)
    web.sent.clear()
    list(made)
    assert 0.7 < web.bytes_sent / size_of(blobs / "large" / kind) < 1.3
    assert web.connections < len(web.sent) / 2


def test_small_samples_are_not_fetched_with_their_neighbours(own_web, short_calls, tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"bin": bytes(2000)}] * 300)
    made = loader(sources.WebDataset(own_web.url("a.tar")), 30, sampler=samplers.Shuffled())
    own_web.sent.clear()
    list(made)
    assert own_web.bytes_sent < 1.3 * path.stat().st_size


def test_a_silent_server_is_asked_again(blobs, web, monkeypatch):
    monkeypatch.setattr(http_store, "_TIMEOUT", urllib3.Timeout(connect=10, read=0.2))
    made = loader(named_files(web.url("files")), 16)
    web.delay = 5
    web.faults += ["delay"]
    assert list(map(rows, made)) == epoch(named_files(blobs / "files"))
    assert made.metrics()["retries"]


def test_retry_after_is_obeyed(monkeypatch):
    pauses, errors = [], [retries.error_for_status(429, {"Retry-After": "7"})]
    monkeypatch.setattr(time, "sleep", pauses.append)

    def attempt():
        if errors:
            raise errors.pop()

    retries.RetryPolicy(60).retrying(attempt, "a file")
    assert max(pauses) >= 7


@both_clients
def test_signed_urls_are_sent_but_never_shown(blobs, web, filesystem):
    web.signature = "hush"
    urls = [web.url(f"moved/tar/00{n}.tar?n={n}&Signature=hush") for n in range(3)]
    remote = sources.WebDataset(urls, filesystem=filesystem)
    assert epoch(remote) == epoch(sources.WebDataset(blobs / "tar"))
    shown = [repr(remote), remote._data.file_of(0), json.dumps(loader(remote, 8).state_dict())]
    for fault in (403, 404, 503, "drop"):
        web.faults.clear()
        web.faults += [fault] * 100_000
        with pytest.raises(StorageError, match="moved/tar/00") as caught:
            epoch(remote, on_error="replace", readers=raydl.Readers(per_shard=0, timeout=0.1))
        shown += traceback.format_exception(caught.value)
    assert "hush" not in "".join(shown)


def test_a_password_is_sent_but_never_shown(web):
    web.authorization = "Basic bWU6aHVzaEA="
    remote = sources.WebDataset(web.url("tar/000.tar").replace("://", "://me:hush%40@"))
    assert remote[0]["cls"] == 0 and "hush" not in repr(remote)


def test_the_query_may_choose_the_file(blobs, web):
    remote = sources.WebDataset(web.url("get?file=tar/{000..002}.tar"))
    assert epoch(remote) == epoch(sources.WebDataset(blobs / "tar"))
    assert sources.WebDataset(web.url("get?file=tar/001.tar"))[0]["cls"] == 80


@pytest.mark.parametrize(
    ("build", "path", "message"),
    [
        (sources.WebDataset, "tar/{001..003}.tar", "tar/003.tar does not exist"),
        (sources.WebDataset, "tar/*.tar", "no folders to search.*brace range"),
        (sources.WebDataset, "loop", "Cannot read .*/loop.*too many redirects"),
        (sources.WebDataset, "tar/000.tar?Signature=old", "Cannot read .*000.tar: .*status 403"),
        (sources.ImageFolder, "files", "HTTP has no folders.*Table"),
    ],
)
def test_lasting_faults_are_named_at_once(web, build, path, message, monkeypatch):
    monkeypatch.setattr(retries, "_jitter", None)  # A retry would fail on this.
    with pytest.raises(raydl.RaydlError, match=message):
        build(web.url(path))


@pytest.mark.parametrize("version", ["ETag", "Last-Modified", None])
def test_indexes_are_cached_by_version_and_a_change_is_noticed(own_web, tmp_path, version):
    own_web.version = version
    path = write_tar(tmp_path / "a.tar", [{"cls": 1}])
    os.utime(path, (1e9, 1e9))
    first = sources.WebDataset(own_web.url("a.tar"))
    own_web.sent.clear()
    sources.WebDataset(own_web.url("a.tar"))
    assert (own_web.bytes_sent == 1) == bool(version)
    write_tar(path, [{"cls": 2}])
    assert sources.WebDataset(own_web.url("a.tar"))[0]["cls"] == 2
    if version:
        with pytest.raises(FileChangedError, match="a.tar has changed"):
            first[0]


def test_coco_tokens_and_empty_files(own_web, tmp_path):
    draw_coco(tmp_path, 3)
    remote = sources.Coco(own_web.url("images"), own_web.url("annotations.json"))
    local = sources.Coco(tmp_path / "images", tmp_path / "annotations.json")
    assert remote[2]["image"] == local[2]["image"]
    np.save(tmp_path / "a.npy", np.arange(12, dtype=np.uint16))
    assert sources.Tokens(own_web.url("a.npy"), 4)[1]["input_ids"].tolist() == [4, 5, 6, 7]
    (tmp_path / "0.txt").touch()
    (tmp_path / "1.txt").write_text("a\nb\n")
    lines = sources.Stream(own_web.url("{0,1}.txt"), shuffle_buffer=0, lanes=1)
    assert next(iter(loader(lines, 2)))["text"] == ["a", "b"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate(blobs, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(retries, "_jitter", None)
    with http.Server(blobs, tls) as server:
        with pytest.raises(StorageError, match="certificate verify failed"):
            sources.WebDataset(server.url("tar/000.tar"))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert sources.WebDataset(server.url("tar/000.tar"))[5]["cls"] == 5
