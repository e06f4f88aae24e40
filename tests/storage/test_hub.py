"""Against a stand-in for the Hugging Face Hub, which the Hub's own client also reads."""

import io
import json
import pickle
import sys
import time
import traceback
from email.utils import formatdate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.http import HTTPFileSystem
from huggingface_hub import HfFileSystem
from pyarrow import fs

import raydl
from raydl import sources
from raydl.errors import ArgumentError, StateMismatchError, StorageError
from raydl.storage import index_cache, retries
from testbed.hub import URI
from testbed.writers import write_tar
from tests.helpers.support import loader, rows
from tests.storage.remote import epoch
from tests.storage.test_fsspec import Minimal

TOKEN = "hush-token"
PATH = URI.removeprefix("hf://")
CLIENTS = {
    "uri": lambda: (f"{URI}/data", None),
    "HfFileSystem": lambda: (f"{PATH}/data", HfFileSystem(skip_instance_cache=True)),
    # This one is read as any other fsspec file system is.
    "wrapped": lambda: ("data", DirFileSystem(PATH, HfFileSystem(skip_instance_cache=True))),
}
each_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    """Forty files, each with two samples of 8.5 kB."""
    folder = tmp_path_factory.mktemp("tars")
    chance = np.random.default_rng(0)
    for number in range(40):
        write_tar(folder / f"{number:02}.tar", [{"bin": chance.bytes(8500)} for _ in range(2)])
    return folder


@pytest.fixture
def pushed(hub, tars):
    hub.push({f"data/{path.name}": path.read_bytes() for path in tars.iterdir()})


@pytest.fixture
def pauses(monkeypatch):
    """Retries sleep on a clock of their own."""

    class Clock:
        time = staticmethod(time.time)

        def __init__(self):
            self.pauses = []
            self.sleep = self.pauses.append

        def monotonic(self):
            return 1 + sum(self.pauses)

    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(retries, "_announced_until", 0)
    return clock.pauses


def parquet(*values):
    file = io.BytesIO()
    pq.write_table(pa.table({"n": values}), file, compression="none")
    return file.getvalue()


def numbers(source):
    return [int(source[index]["n"]) for index in range(len(source))]


def saved_after(source, steps):
    made = loader(source, 2)
    batches = iter(made)
    for _ in range(steps):
        next(batches)
    return json.loads(json.dumps(made.state_dict())), list(map(rows, batches))


@each_client
def test_an_epoch_fetches_the_data_once_with_a_few_calls(hub, tars, pushed, short_calls, client):
    path, filesystem = CLIENTS[client]()
    source = sources.WebDataset(f"{path}/{{00..39}}.tar", filesystem=filesystem)
    made = loader(source, 16)
    hub.cdn.sent.clear()
    assert list(map(rows, made)) == epoch(sources.WebDataset(tars))
    assert 1 <= hub.cdn.bytes_sent / (80 * 8500) < 1.3
    assert len(hub.api_calls) <= (12 if client == "wrapped" else 2)


def test_a_reader_asks_the_hub_once_for_each_file_and_again_when_a_link_expires(hub, tars, pushed):
    source = pickle.loads(pickle.dumps(sources.WebDataset(f"{URI}/data/0*")))
    hub.api_calls.clear()
    hub.downloads.clear()
    expected = epoch(sources.WebDataset(tars / "0*"))
    assert epoch(source) == expected
    assert (len(hub.api_calls), len(hub.downloads)) == (0, 10)
    hub.cdn.signature = "second"
    assert epoch(source) == expected


@each_client
def test_bytes_and_indexes_are_cached_across_a_push(hub, tmp_path, pushed, monkeypatch, client):
    path, filesystem = CLIENTS[client]()
    readers = raydl.Readers(per_shard=0, disk_cache="100MB", disk_cache_dir=tmp_path)

    def read():
        source = sources.WebDataset(f"{path}/0[0-2].tar", filesystem=filesystem)
        made = loader(source, 3, readers=readers)
        hub.cdn.sent.clear()
        return list(map(rows, made))

    first = read()
    hub.push({"README.md": b"News"})
    with monkeypatch.context() as patch:
        patch.setattr(index_cache, "RangeFile", None)  # Scanning would fail.
        assert read() == first
    assert hub.cdn.bytes_sent == 0

    hub.push({"data/00.tar": (hub.root / hub.branches["main"] / "data/39.tar").read_bytes()})
    assert read() != first


def test_a_file_system_that_pyarrow_wraps_for_a_uri_does_not_read_ahead(tars, monkeypatch):
    filesystem = Minimal()
    wrapped = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    monkeypatch.setattr("raydl.storage.stores.from_uri", lambda *_: (wrapped, ""))
    source = sources.WebDataset(f"other://{tars}/00.tar")
    filesystem.fetched = 0
    assert len(source[0]["bin"]) == 8500 and filesystem.fetched < 11_000


def test_a_store_without_versions_says_that_it_is_not_cached(own_web, tmp_path, caplog):
    own_web.version = None
    write_tar(tmp_path / "a.tar", [{"cls": 1}] * 4)
    readers = raydl.Readers(per_shard=0, disk_cache="100MB", disk_cache_dir=tmp_path)
    list(loader(sources.WebDataset(own_web.url("a.tar")), 1, readers=readers))
    assert caplog.text.count("a.tar tells no ETag") == 1


ASKING_FOR_50_SECONDS = {
    "seconds": lambda: {"Retry-After": "50"},
    "date": lambda: {"Retry-After": formatdate(time.time() + 51, usegmt=True)},
    "limit": lambda: {"RateLimit": '"api";r=0;t=50'},
}


@pytest.mark.parametrize("header", ASKING_FOR_50_SECONDS)
@pytest.mark.parametrize("client", ["uri", "HfFileSystem", "http", "HTTPFileSystem"])
def test_a_pause_is_obeyed_while_building(hub, own_web, tmp_path, pauses, caplog, client, header):
    hub.push({"data/a.parquet": parquet(1, 2)})
    (tmp_path / "a.parquet").write_bytes(parquet(1, 2))
    if client in CLIENTS:
        server = hub
        path, filesystem = CLIENTS[client]()
    else:
        server = own_web
        path = own_web.url("a.parquet")
        filesystem = HTTPFileSystem() if client == "HTTPFileSystem" else None
    server.fault_headers = ASKING_FOR_50_SECONDS[header]()
    server.faults += [429, 429]
    assert numbers(sources.Parquet(path, filesystem=filesystem)) == [1, 2]
    assert len(pauses) == 2 and all(45 <= pause < 52 for pause in pauses)
    assert "asks for a pause" in caplog.text


def test_a_pause_is_taken_from_the_error_behind_that_of_s3fs(tars, pauses):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    answer = {"HTTPStatusCode": 503, "HTTPHeaders": {"retry-after": "9"}}
    error = ClientError({"Error": {"Code": "SlowDown"}, "ResponseMetadata": answer}, "GetObject")
    filesystem = Minimal()
    filesystem.failures = iter([translate_boto_error(error)])
    assert len(sources.WebDataset(tars / "00.tar", filesystem=filesystem)) == 2
    assert 9 <= pauses[0] < 10


def test_pauses_have_an_end(hub, pushed, pauses):
    source = sources.WebDataset(f"{URI}/data/00.tar")
    hub.fault_headers = hub.cdn.fault_headers = {"Retry-After": "100"}
    hub.cdn.faults += [429] * 100
    with pytest.raises(StorageError, match=r"pause of 100 s.*raise Readers\(timeout"):
        epoch(source, readers=raydl.Readers(per_shard=0, timeout=30))
    hub.faults += [429] * 100
    pauses.clear()
    with pytest.raises(StorageError, match="status 429.*pause of 100 s"):
        sources.WebDataset(URI)
    assert 400 < sum(pauses) < 610


def test_values_are_those_that_the_hubs_client_reads(hub):
    hub.page_size = 2
    hub.push({f"data/a b#{n}/train-{n}.parquet": parquet(*range(n, 3000, 7)) for n in range(3)})
    hub.push({"data/test-0.parquet": parquet(-1), ".gitattributes": b"*", "README.md": b"#"})
    hub.faults += [None, None, 503]  # In the middle of the listing.
    source = sources.Parquet(URI, split="train")
    client = HfFileSystem(skip_instance_cache=True)
    files = sorted(name for name in client.find(PATH) if "train" in name)
    expected = pa.concat_tables(pq.read_table(io.BytesIO(client.cat(name))) for name in files)
    assert source._data.column("n").tolist() == expected["n"].to_pylist() and len(files) == 3
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.Parquet(URI)


CARD = {
    "configs": [
        {
            "config_name": "en",
            "data_files": [
                {"split": "train_sft", "path": ["en/b-*", "en/a-*"]},
                {"split": "validation", "path": "en/c-*"},
            ],
        },
        {"config_name": "sample", "data_files": "small/**"},
        {"config_name": "de", "data_dir": "german"},
    ]
}


def test_the_card_says_which_files_form_a_subset_and_a_split(hub):
    names = ["en/a-0", "en/b-0", "en/c-0", "small/x/test", "german/train", "german/test"]
    hub.push({f"{name}.parquet": parquet(n) for n, name in enumerate(names)}, CARD)
    assert numbers(sources.Parquet(f"{URI}/en", split="train_sft")) == [1, 0]
    assert numbers(sources.Parquet(f"{URI}/en", split="val")) == [2]
    assert numbers(sources.Parquet(f"{URI}/en", split="all")) == [1, 0, 2]
    assert numbers(sources.Parquet(f"{URI}/sample", split="train")) == [3]
    assert numbers(sources.Parquet(f"{URI}/de", split="test")) == [5]
    assert numbers(sources.Parquet(f"{URI}/en/a-*")) == [0]
    for path, split, message in [
        (URI, "train", f"subsets .*sample.*Choose one, as in .{URI}/en"),
        (f"{URI}/en", None, "holds the splits .*train_sft"),
        (f"{URI}/en", "train", "no split 'train'.*train_sft"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            sources.Parquet(path, split=split)
    hub.push({}, {"configs": [CARD["configs"][0], CARD["configs"][1] | {"default": True}]})
    assert numbers(sources.Parquet(URI, split="train")) == [3]


def jsonl(first):
    return "".join(f'{{"n": {n}}}\n' for n in range(first, first + 8)).encode()


def loose_files(first):
    return {f"files/{n}.bin": bytes([first + n]) for n in range(8)}


PINNED = {
    "parquet": (
        lambda uri: sources.Parquet(uri, split="train"),
        lambda first: {"train.parquet": parquet(*range(first, first + 8))},
    ),
    "mixed stream": (
        lambda uri: sources.Mix([sources.Stream(uri, shuffle_buffer=4, lanes=1)], weights=[1]),
        lambda first: {"train.jsonl": jsonl(first)},
    ),
    "table": (
        lambda uri: sources.Table({"n": range(8)}, files={"data": uri + "/files/{n}.bin"}),
        loose_files,
    ),
}


@pytest.mark.parametrize("kind", PINNED)
def test_a_push_changes_no_run_and_a_resume_names_the_saved_commit(hub, kind):
    build, files = PINNED[kind]
    commit = hub.push(files(10))
    for_a_reader = pickle.dumps(build(URI))
    at_start, whole = saved_after(build(URI), 0)
    state, rest = saved_after(build(URI), 1)

    def resumed(uri, saved=state):
        made = loader(build(uri), 2)
        made.load_state_dict(saved)
        return list(map(rows, made))

    hub.push({"README.md": b"News"})
    if kind != "table":  # Its files are not listed, so any push may have changed them.
        assert resumed(URI) == rest
    hub.push(files(20))  # With the same names and sizes.
    assert saved_after(build(URI), 0)[1] != whole
    assert saved_after(pickle.loads(for_a_reader), 0)[1] == whole
    for saved in (state, at_start):
        with pytest.raises(StateMismatchError, match=f'begin the path with "{URI}@{commit}"'):
            resumed(URI, saved)
    assert resumed(f"{URI}@{commit}") == rest
    assert resumed(str(hub.root / commit)) == rest


def test_states_keep_their_record_of_a_commit(hub):
    """Stored states hold these digests."""
    commit = hub.push({"a.jsonl": jsonl(10)})
    state, _ = saved_after(sources.Stream(URI, shuffle_buffer=0, lanes=1), 1)
    digests = {"names": "b67fce9e248a", "contents": "ea1a390b6a5d"}
    assert state["commits"] == [{"repository": URI, "id": commit, **digests}]
    assert state["format_version"] == 4


def test_remix_takes_files_that_a_push_has_added(hub):
    def build():
        return sources.Stream(URI, shuffle_buffer=0, lanes=1)

    hub.push({"0.jsonl": jsonl(10)})
    state, rest = saved_after(build(), 1)
    hub.push({"1.jsonl": jsonl(20)})
    made = loader(build(), 2)
    made.load_state_dict(state, remix=True)
    assert list(map(rows, made))[:3] == rest


def test_revisions_and_folders_of_images(hub, folder):
    hub.push({"a.parquet": parquet(1)}, branch="refs/convert/parquet")
    assert numbers(sources.Parquet(f"{URI}@refs/convert/parquet")) == [1]
    assert numbers(sources.Parquet(f"{URI}@refs%2Fconvert%2Fparquet/a.parquet")) == [1]
    images = {name: (folder / name / "000.jpg").read_bytes() for name in ("ant", "bee")}
    commit = hub.push({f"{s}/{n}/0.jpg": images[n] for s in ("train", "test") for n in images})
    local = sources.ImageFolder(hub.root / commit, split="test")
    assert epoch(sources.ImageFolder(URI, split="test")) == epoch(local)
    assert sources.File(f"{URI}@{commit}/test/bee/0.jpg").read() == images["bee"]


@pytest.mark.parametrize("revision", ["", "@main"])
def test_the_file_of_a_sample_must_name_its_commit(hub, revision):
    def files(root):
        return sources.Function(lambda _: {"data": sources.File(f"{root}/a.bin")}, 2)

    commit = hub.push({"a.bin": b"old"})
    with pytest.raises(StorageError, match=f"names no commit.* {URI}@{commit},"):
        list(loader(files(URI + revision), 2, on_error="replace"))
    hub.push({"a.bin": b"new"})
    assert next(iter(loader(files(f"{URI}@{commit}"), 2)))["data"] == [b"old", b"old"]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_token_goes_only_to_the_hub(hub, pushed, tmp_path, monkeypatch, is_given):
    hub.token = TOKEN
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "other" if is_given else TOKEN)
        filesystem = HfFileSystem(token=TOKEN, skip_instance_cache=True) if is_given else None
        source = sources.WebDataset(f"{URI}/data/00.tar", filesystem=filesystem)
    source = pickle.loads(pickle.dumps(source))  # As on a node where nobody has logged in.
    store = source._data.files.store
    shown = [repr(source), json.dumps(saved_after(source, 1)), store.address(f"{PATH}/data/00.tar")]
    hub.token = "renewed"
    hub.cdn.signature = "second"
    with pytest.raises(StorageError, match="00.tar: HTTP status 401.*HF_TOKEN") as caught:
        epoch(source, on_error="replace")
    shown += traceback.format_exception(caught.value)
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\N{EN DASH}")
    with pytest.raises(ArgumentError, match="token has a character") as caught:
        sources.WebDataset(URI)
    shown += traceback.format_exception(caught.value)
    assert TOKEN not in "".join(shown)


def test_mistakes_are_named_at_once(hub, monkeypatch):
    monkeypatch.setattr(retries, "_jitter", None)  # A retry would fail on this.
    hub.push({"a.parquet": parquet(1)})
    for path, message in [
        ("hf://datasets/squad", "names no repository.*owner/name"),
        ("hf://datasets/owner/other", "owner/other: .*no such repository.*hf auth login"),
        (f"{URI}@nightly", "no such repository or revision"),
        (f"{URI}/b/a.parquet", f"{URI}/b/a.parquet does not exist"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            sources.Parquet(path)
    hub.token = TOKEN
    hub.is_gated = True
    with pytest.raises(StorageError, match="a.parquet: HTTP status 401.*gated"):
        sources.Parquet(URI)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"raydl\[hub\]"):
        sources.Parquet(URI)
