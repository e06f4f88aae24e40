"""The cache of decoded images."""

import gc
import multiprocessing
import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.imaging.cache import store as cache_module
from raydl.imaging.cache.store import Cache
from raydl.readers import cache_bytes
from tests.helpers.support import (
    AUGMENT,
    encode,
    eventually,
    global_batches,
    loader,
    no_actors,
    photo,
    real_data,
    rows,
    shards,
)


def cached(source, batch_size, cache="50MB", per_shard=0, threads=None, **options):
    readers = raydl.Readers(per_shard=per_shard, threads=threads, cache=cache)
    return loader(source, batch_size, **{"transform": AUGMENT, **options}, readers=readers)


def holders():
    """The cache files of this module's size that any process has open."""
    found = set()
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if re.search(r"raydl-cache-.*-50000000 ", os.readlink(link)):
                found.add(link.stat().st_ino)
        except OSError:
            continue
    return found


def every_kind_of_file():
    kinds = [{"subsampling": n, "progressive": p} for n in range(3) for p in (False, True)]
    files = [encode(photo(150 + n, 203 - 9 * n, n), **kind) for n, kind in enumerate(kinds)]
    files += [encode(photo(90, 70).convert(mode)) for mode in ("L", "CMYK")]
    scans = encode(photo(300, 400), progressive=True)
    files += [scans[: len(scans) * n // 20] + b"\xff\xd9" for n in (1, 2, 3, 5)]
    return [*files, encode(photo(), "PNG"), encode(photo())[:400], b"no image"]


@pytest.mark.parametrize("decode", [{}, {"mode": "L"}, {"mode": "BGR"}, {"max_side": 100}])
def test_the_bytes_equal_an_uncached_run_s(decode):
    table = sources.Table({"image": every_kind_of_file()})
    options = {"transform": [T.Decode(**decode), T.RandomResizedCrop(96)], "on_error": "replace"}
    with cached(table, 15, threads=2, **options) as made:
        plain, epochs = loader(table, 15, **options), []
        for _ in range(8):
            epochs.append(list(map(rows, made)))
            assert epochs[-1] == list(map(rows, plain))
        assert not set(epochs[0][0]) & set(epochs[1][0])
        assert made.metrics()["cache_hits"] >= 7 * 12


@pytest.mark.parametrize("folder", ["flowers", "images/ordinary"])
def test_real_photos_too(folder):
    source = sources.ImageFolder(real_data(folder))
    with cached(source, 64, "1GB") as made:
        plain = loader(source, 64, transform=AUGMENT)
        for _ in range(2):
            assert list(map(rows, made)) == list(map(rows, plain))


def test_changing_a_batch_or_a_sample_leaves_the_cache_alone(photos):
    spoil = T.Map(lambda image: image.add_(1), "image")
    with cached(photos, 26, transform=[T.Decode(), spoil, T.CenterCrop(32)]) as made:
        first = rows(batch := next(iter(made)))
        batch["image"].zero_()
        made.set_epoch(0)
        assert rows(next(iter(made))) == first


def test_the_hit_rate_is_the_share_that_fits():
    table = sources.Table({"image": [encode(photo(200, 200, seed)) for seed in range(200)]})
    with cached(table, 20, cache=80 * 200 * 200 * 3) as made:
        list(made)
        assert made.metrics()["cache_hits"] == 0
        list(made), list(made)
        assert made.metrics()["cache_hits"] / 400 == pytest.approx(0.4, abs=0.02)


def test_the_readers_of_a_node_share_one_cache_that_leaves_nothing(cluster, photos):
    gc.collect()  # An earlier test's loader may still hold this cache.
    before, names = holders(), set(os.listdir("/dev/shm"))
    alone = shards(loader(photos, 8, transform=AUGMENT), 1)
    with cached(photos, 8, per_shard=1) as made:
        ranks = made.streaming_split(2)
        for _ in range(3):
            assert list(global_batches(ranks)) == list(global_batches(alone))
        assert len(holders() - before) == 1
        with cached(photos, 8) as latecomer:
            list(latecomer)
            assert latecomer.metrics()["cache_misses"] == 0
        assert not [name for name in set(os.listdir("/dev/shm")) - names if "raydl" in name]
    eventually(no_actors)
    eventually(lambda: holders() <= before)


def entry(number):
    return number.to_bytes(16, "little"), np.full((100, 100, 3), number % 251 + 1, np.uint8)


def fill(name, start):
    cache = Cache(name, 1 << 28)
    for number in range(start, start + 1000):
        cache.put(*entry(number))


def test_a_killed_writer_leaves_no_half_entry_and_no_lock(monkeypatch):
    name = f"test-{os.getpid()}"
    cache, write, fork = Cache(name, 1 << 28), os.pwrite, multiprocessing.get_context("fork")

    def die_halfway(descriptor, data, offset):
        if len(data) > 100:
            write(descriptor, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", die_halfway)
        (writer := fork.Process(target=fill, args=(name, 0))).start()
        writer.join()
    assert writer.exitcode == -signal.SIGKILL and cache.get(entry(0)[0]) is None

    for start in range(0, 8000, 1000):
        (writer := fork.Process(target=fill, args=(name, start))).start()
        while cache.get(entry(start)[0]) is None:
            time.sleep(0.001)
        writer.kill(), writer.join()
    for key, image in map(entry, range(8000)):
        assert cache.get(key) is None or np.array_equal(cache.get(key), image)
    cache.put(*entry(9000))
    assert np.array_equal(cache.get(entry(9000)[0]), entry(9000)[1])


def test_too_little_shared_memory_is_a_clear_error(photos, monkeypatch):
    with pytest.raises(raydl.RaydlError, match="/dev/shm on .* too little .* --shm-size"):
        list(cached(photos, 8, "900TB"))

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache_module, "os", SimpleNamespace(**{**vars(os), "pwrite": full}))
    with cached(photos, 8, "51MB", on_error="replace") as made:  # Not one that is already full.
        with pytest.raises(raydl.RaydlError, match="too little for a cache"):
            list(made)


def test_a_cache_without_decode_warns(photos):
    with pytest.warns(raydl.RaydlWarning, match="no such step"):
        cached(photos, 4, transform=[])


def test_sizes():
    sizes = {"8GB": 8e9, "1.5 GiB": 1.5 * 2**30, "500m": 5e8, 10**9: 1e9, 8e9: 8e9}
    assert {text: cache_bytes(raydl.Readers(cache=text)) for text in sizes} == sizes
    for wrong in ("lots", 8, True, "-1GB"):
        with pytest.raises(ValueError, match='"8GB"'):
            raydl.Readers(cache=wrong)
