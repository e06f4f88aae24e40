"""Against a real S3 server."""

import contextlib
import re
import shutil
import threading

import pytest

import raydl
from raydl import samplers, sources
from raydl.storage import retries
from testbed import s3
from testbed.writers import TFRECORD_COLUMNS, write_all
from tests.helpers.support import AUGMENT, loader, rows

KINDS = {
    "photos": sources.ImageFolder,
    "tar": sources.WebDataset,
    "tfrecord": lambda path, **options: sources.TFRecord(path, TFRECORD_COLUMNS, **options),
    "parquet": sources.Parquet,
}


@pytest.fixture(scope="module")
def server(folder, photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("s3")
    write_all(root / "bucket", list(photos))
    shutil.copytree(folder, root / "bucket/photos")
    shutil.copy(photos.paths[0], root / "bucket/photos/ant/with spaces, é+[1].jpg")
    (root / "bucket/photos/.DS_Store").touch()
    with s3.serve(root) as port:
        yield root / "bucket", port


@pytest.fixture
def proxy(server):
    with contextlib.closing(s3.Proxy(server[1])) as proxy:
        yield proxy


def epoch(source, **options):
    return [rows(batch) for batch in loader(source, 8, **options)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_batches_and_states_as_from_disk(server, proxy, kind):
    local = KINDS[kind](server[0] / kind)
    by_uri = KINDS[kind](proxy.uri(f"bucket/{kind}"))
    by_filesystem = KINDS[kind](f"s3://bucket/{kind}/", filesystem=proxy.filesystem())
    for remote in (by_uri, by_filesystem):
        assert epoch(remote) == epoch(local)
        assert loader(remote, 8).state_dict() == loader(local, 8).state_dict()
        assert s3.SECRET_KEY not in repr(remote) + remote._data.file_of(
            0
        ) and "s3://bucket/" in repr(remote)


def test_globs_ranges_and_tables(proxy, photos):
    for pattern in ("bucket/t?r/*.tar", "bucket/tar/{000..001}.tar"):
        assert len(sources.WebDataset(proxy.uri(pattern))) == 26
    table = sources.Table({"id": [3, 99]}, {"image": proxy.uri("bucket/photos/ant/{id:03d}.jpg")})
    assert table[0]["image"] == photos[3]["image"]
    with pytest.raises(raydl.SampleError, match="s3://bucket/photos/ant/099.jpg does not exist"):
        table[1]


def test_through_actors(cluster, server, proxy):
    remote = sources.ImageFolder(proxy.uri("bucket/photos"))
    with raydl.Loader(remote, global_batch_size=8, transform=AUGMENT) as made:
        assert list(map(rows, made)) == epoch(
            sources.ImageFolder(server[0] / "photos"), transform=AUGMENT
        )


def test_neighbouring_ranges_are_one_request(proxy):
    source = sources.WebDataset(proxy.uri("bucket/tar/000.tar"))
    made = loader(source, 13, sampler=samplers.Sequential())  # Which opens the file.
    before = proxy.requests
    list(made)
    assert proxy.requests - before == 1


def test_requests_overlap(proxy):
    """No response leaves until 16 requests are under way."""
    source = sources.ImageFolder(proxy.uri("bucket/photos")).subset(range(16))
    together, read = threading.Barrier(16, timeout=20), source._parent._files.store.read
    source._parent._files.store.read = lambda *given: (together.wait(), read(*given))[1]
    assert len(epoch(source)) == 2  # Two batches of 8, so the second was fetched ahead.


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_and_cut_connections_lose_nothing(server, proxy, kind):
    remote = KINDS[kind](f"bucket/{kind}", filesystem=proxy.filesystem(attempts=1))
    shard = loader(remote, 8).iterator()
    proxy.down, proxy.cuts_left = True, 12
    threading.Timer(1, setattr, (proxy, "down", False)).start()
    assert list(map(rows, shard)) == epoch(KINDS[kind](server[0] / kind))
    assert shard.metrics()["retries"] and proxy.cuts_left <= 0


def test_retries_are_bounded(proxy):
    remote = sources.ImageFolder("s3://bucket/photos", filesystem=proxy.filesystem(attempts=1))
    proxy.down = True
    with pytest.raises(OSError, match=r"Cannot read s3://bucket/photos/.*after trying") as caught:
        epoch(remote, on_error="replace", readers=raydl.Readers(per_shard=0, timeout=0.5))
    assert not isinstance(caught.value, raydl.SampleError)


def test_lasting_faults_are_not_retried(proxy, monkeypatch):
    monkeypatch.setattr(retries, "_jitter", None)  # A retry would fail on this.
    for path in ("bucket/nothing", "nobucket/photos"):
        with pytest.raises(FileNotFoundError, match=f"s3://{path} does not exist"):
            sources.ImageFolder(proxy.uri(path))
    with pytest.raises(raydl.RaydlError, match="Cannot read bucket/tar"):
        sources.WebDataset("bucket/tar", filesystem=proxy.filesystem("wrong"))


def test_a_stream_goes_on_through_an_outage(server, proxy):
    def build(path, **options):
        return sources.Stream(path, shuffle_buffer=8, lanes=2, **options)

    remote = build("bucket/tar", filesystem=proxy.filesystem(attempts=1))
    proxy.down, proxy.cuts_left = True, 3
    threading.Timer(1, setattr, (proxy, "down", False)).start()
    assert epoch(remote, on_error="replace") == epoch(build(server[0] / "tar"))
    assert proxy.cuts_left <= 0


def test_our_retries_stand_in_for_the_retry_strategy_that_pickling_loses(cluster, server, proxy):
    asked = []

    def refuse(request):
        """The first range, more often than the client itself tries."""
        if wanted := re.match(rb"(?is)GET (\S+).*bytes=(\d+)", request):
            asked.append(wanted.groups())
            if wanted.groups() == asked[0] and asked.count(asked[0]) <= 7:
                return s3.SLOW_DOWN

    source = sources.WebDataset("bucket/tar", filesystem=proxy.filesystem())
    expected = epoch(sources.WebDataset(server[0] / "tar"))
    with loader(source, 8, readers=raydl.Readers(per_shard=1), on_error="replace") as made:
        proxy.refuse = refuse
        assert list(map(rows, made)) == expected
        assert made.metrics()["retries"] and not made.metrics()["bad_samples"]
