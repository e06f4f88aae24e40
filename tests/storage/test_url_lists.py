"""A bad URL among many is a bad sample. An outage is not."""

import contextlib
import json
import pickle
import socket
import tracemalloc

import pytest
from fsspec.implementations.http import HTTPFileSystem

import raydl
from raydl import samplers, sources
from raydl.errors import StateMismatchError, StorageError
from raydl.sources.base import data_of
from raydl.storage import retries
from raydl.storage.lazy_file import current_opener
from raydl.storage.stores import Locator, url_list
from testbed import http
from testbed.writers import write_tar
from tests.helpers.support import loader, rows

IMPATIENT = raydl.Readers(per_shard=0, timeout=0.2)
BUILDERS = {
    "table": lambda urls: sources.Table({"url": urls}, files={"data": "{url}"}),
    "fsspec": lambda urls: sources.Table(
        {"url": urls}, files={"data": "{url}"}, filesystem=HTTPFileSystem()
    ),
    "files": lambda urls: sources.Function(lambda n: {"data": sources.File(urls[n])}, len(urls)),
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.005)
    monkeypatch.setattr(url_list, "_SECONDS_FOR_A_STRANGER", 0.02)


@pytest.fixture
def hosts(tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.bin").write_bytes(bytes([number]) * 2)
    with contextlib.ExitStack() as servers:
        yield [servers.enter_context(http.Server(tmp_path)) for _ in range(3)]


@pytest.fixture
def dead_host():
    with socket.socket() as closed:  # It keeps the port, and does not listen.
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def spread_over(hosts):
    return [hosts[number % len(hosts)].url(f"{number}.bin") for number in range(12)]


def good_rows(source, batch_size=4, **options):
    made = loader(source, batch_size, sampler=samplers.Sequential(), on_error="replace", **options)
    pairs = [pair for batch in made for pair in zip(batch["data"], batch.valid, strict=True)]
    return [data[0] for data, is_valid in pairs if is_valid]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_403_and_a_dead_host_among_many_are_bad_samples(hosts, dead_host, kind, count):
    urls = spread_over(hosts[:count])
    urls[0] += "?Signature=hush"
    urls[6] = f"{dead_host}/6.bin"
    urls[9] = "http://127.0.0.1:no port/9.bin"
    assert good_rows(BUILDERS[kind](urls)) == [1, 2, 3, 4, 5, 7, 8, 10, 11]


@pytest.mark.parametrize("fault", ["403", "Connection"])
def test_the_very_first_url_may_be_the_bad_one(hosts, dead_host, short_calls, fault):
    urls = spread_over(hosts)
    urls[0] = f"{urls[0] if fault == '403' else dead_host + '/0.bin'}?Signature=hush"
    source = pickle.loads(pickle.dumps(BUILDERS["table"](urls)))
    with pytest.raises(raydl.SampleError, match=f"Sample 0 .*0.bin.*{fault}") as caught:
        source[0]
    assert "hush" not in str(caught.value)
    assert good_rows(source, 1) == list(range(1, 12))


def test_a_file_that_is_read_in_parts_is_judged_too(hosts, dead_host):
    opener = current_opener()
    urls = [hosts[0].url("1.bin"), hosts[0].url("2.bin?Signature=x"), f"{dead_host}/3.bin"]
    good, *bad = [opener.open(sources.File(url)) for url in urls]
    for file in bad:
        with pytest.raises(raydl.errors.DataError, match="though other URLs can be read"):
            file[:1]
    assert good[:1] == b"\1"


@pytest.mark.parametrize("fault", [403, 503, "drop"])
@pytest.mark.parametrize("kind", ["table", "files"])
def test_an_outage_of_all_is_an_error(hosts, kind, fault):
    source = BUILDERS[kind](spread_over(hosts))
    assert good_rows(source) == list(range(12))
    for host in hosts:
        host.faults += [fault] * 10_000
    with pytest.raises(StorageError, match=r"Cannot read http://127.0.0.1:\d+/\d+.bin") as caught:
        good_rows(source, readers=IMPATIENT)
    assert type(caught.value) is StorageError


@pytest.mark.parametrize("fault", [403, 503])
def test_so_is_one_of_the_host_that_has_most_of_the_list(hosts, fault):
    source = BUILDERS["table"](spread_over([hosts[0], hosts[0], hosts[1]]))
    hosts[0].faults += [fault] * 10_000
    with pytest.raises(StorageError, match=f"status {fault}") as caught:
        good_rows(source, readers=IMPATIENT)
    assert type(caught.value) is StorageError


@pytest.mark.parametrize("count", [1, 3])
def test_a_passing_fault_loses_no_sample(hosts, count):
    source = BUILDERS["table"](spread_over(hosts))
    good_rows(source)
    for host in hosts[:count]:
        host.faults += [503, "drop", 429] * 5
    assert good_rows(source) == list(range(12))


def signed(hosts, signature):
    for host in hosts:
        host.signature = signature
    query = f"?Expires={len(signature)}&Signature={signature}&token={signature}"
    return [url + query for url in spread_over(hosts)]


def test_a_table_of_urls_that_were_signed_again_resumes(hosts):
    def started(urls):
        return loader(BUILDERS["table"](urls), 4)

    first = started(signed(hosts, "hush"))
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    rest = [batch["data"] for batch in batches]
    assert "hush" not in json.dumps(state)

    urls = signed(hosts, "a/longer/one")
    second = started(urls)
    second.load_state_dict(state)
    assert [batch["data"] for batch in second] == rest
    for others in (urls[::-1], [f"{url}&size=small" for url in urls]):
        with pytest.raises(StateMismatchError, match="content"):
            started(others).load_state_dict(state)


def test_the_length_of_signatures_does_not_matter():
    def state(length):
        urls = [[f"https://host.invalid/{n}.jpg?sig={'s' * length}"] for n in range(100)]
        return loader(sources.Table({"urls": urls}), 4).state_dict()

    assert state(100_000) == state(200_000)


def test_a_state_whose_digest_holds_the_signatures_still_loads():
    source = sources.Table({"url": [f"https://host.invalid/{n}.jpg?sig={n}" for n in range(8)]})
    made = loader(source, 4)
    state = made.state_dict() | {"step": 1}
    assert state["fingerprint"]["content"] != "rows #3d79b27a49b9"
    state["fingerprint"]["content"] = "rows #3d79b27a49b9"
    made.load_state_dict(state)
    assert len(list(made)) == 1


def test_shards_that_were_signed_again_resume(own_web, tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", [{"cls": 4 * number + n} for n in range(4)])

    def started(signature):
        own_web.signature = signature
        return loader(sources.WebDataset(own_web.url(f"{{0..1}}.tar?Signature={signature}")), 2)

    first = started("old")
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    rest = list(map(rows, batches))
    second = started("newer")
    second.load_state_dict(state)
    assert list(map(rows, second)) == rest


def test_a_reader_keeps_nothing_for_the_urls_that_it_has_passed(hosts):
    urls = [f"{hosts[0].url(f'{number}.bin')}?size=large" for number in range(3000)]
    table = sources.Table({"url": urls}, files={"data": "{url}"})
    opener = current_opener()
    opener.open(sources.File(urls[0]))
    tracemalloc.start()
    try:
        for number, url in enumerate(urls):
            data_of(table).file_of(number)
            opener.open(sources.File(url))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    kept = snapshot.filter_traces([tracemalloc.Filter(True, "*/storage/stores/*")]).traces
    assert sum(trace.size for trace in kept) < 60_000


def test_urls_that_only_their_queries_tell_apart_are_other_files():
    urls = [f"http://127.0.0.1/get?id={id}&Signature={key}" for id, key in ("1a", "2a", "1b")]
    (store, one), (_, two), (_, signed_again) = map(Locator(for_samples=True), urls)
    assert one != two and one == signed_again and len({one, two, signed_again}) == 2
    assert store.address(one) != store.address(two) and "Signature" not in f"{one} {one!r}"
    assert pickle.loads(pickle.dumps(two)).url == urls[1]
