"""Is loading the bottleneck? Time passes only where these tests make it pass."""

import itertools
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import pytest
import ray

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.core import timing
from raydl.imaging import native
from raydl.runtime import consumer
from raydl.runtime.metrics import report
from tests.helpers.support import AUGMENT, eventually, loader


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, perf_counter=lambda: clock.now)

    def spend(seconds, value=None):
        clock.now += seconds
        return value

    for module in (timing, consumer):
        monkeypatch.setattr(module, "time", clock)
    return spend


def test_each_stage_and_the_wait_are_told_apart(clock):
    made = loader(
        sources.Function(lambda index: clock(0.25, index), 20),
        4,
        transform=T.Map(lambda sample: clock(0.5, sample)),
        collate=lambda samples: clock(1, samples),
    )
    assert "too few batches" in made.stats()
    for _ in range(2):
        for _ in made:
            clock(12)
        clock(1000)  # Between passes, the loop is none of the loader's business.
    figures = made.metrics()
    seconds = [figures[f"{name}_seconds"] for name in ("read", "transform", "collate", "startup")]
    assert seconds == [10, 20, 10, 4]
    assert figures["wait_share"] == pytest.approx(9 * 4 / (9 * 4 + 8 * 12))
    assert figures["samples_per_second"] == pytest.approx(36 / (9 * 4 + 8 * 12))
    assert "27% of the loop's time" in made.stats() and "read 250,000" in made.stats()
    assert made.stats().endswith(figures["advice"]) and "per_shard=None" in figures["advice"]


def test_decoding_is_no_part_of_transforming(photos, monkeypatch):
    list(made := loader(photos, 26, transform=AUGMENT))
    assert made.metrics()["decode_seconds"] > 0 and made.metrics()["transform_seconds"] > 0

    monkeypatch.setattr(native, "IS_BUILT", False)  # It has a clock of its own.
    ticks = itertools.count()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    made = loader(photos, 26, transform=AUGMENT, readers=raydl.Readers(per_shard=0, threads=1))
    list(made)
    assert (made.metrics()["decode_seconds"], made.metrics()["transform_seconds"]) == (1, 2)


@pytest.mark.parametrize(
    ("figures", "options", "expected"),
    [
        ({"wait_share": 0.01, "decode_seconds": 9}, {}, "not the bottleneck"),
        ({"read_seconds": 9, "bytes_read": 1}, {}, "Readers(per_shard=4)"),
        ({"read_seconds": 9}, {}, "T.Decode"),
        ({"decode_seconds": 9}, {}, 'cache="8GB"'),
        (
            {"decode_seconds": 9},
            {"readers": raydl.Readers(cache="1GB"), "transform": AUGMENT},
            "raise Readers(cache=",
        ),
        ({"decode_seconds": 900}, {}, "Decode(max_side=1024)"),
        ({"decode_seconds": 900}, {"transform": T.Decode(max_side=99)}, "cache"),
        ({"transform_seconds": 9}, {}, 'placement="spread"'),
        ({"transform_seconds": 9}, {"transform": T.Map(dict)}, "after the crop"),
        ({"collate_seconds": 9}, {"collate": list}, "collate="),
        ({"transfer_seconds": 6, "decode_seconds": 9}, {}, "global_batch_size"),
    ],
)
def test_the_advice_names_a_setting(photos, figures, options, expected):
    made = loader(photos, 4, **options)
    busy = {"wait_share": 0.5, "readers": 2, "threads": 1, "device": "cpu", "samples": 10_000}
    assert expected in report.advice({**made.metrics(), **busy, **figures}, made._own.spec)


def test_prometheus_gets_the_figures(cluster):
    (port,) = [
        n["MetricsExportPort"] for n in ray.nodes() if n["NodeID"] == cluster.head_node.node_id
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    token = (Path.home() / ".ray/auth_token").read_text().strip()
    direct.addheaders = [("Authorization", f"Bearer {token}")]

    def scraped(name):
        time.sleep(0.3)
        try:
            lines = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode().splitlines()
        except URLError:  # Ray's agent is still starting.
            return []
        own = [
            line
            for line in lines
            if line.startswith(f"ray_raydl_{name}_total") and '"scraped"' in line
        ]
        return [float(line.split()[-1]) for line in own if 'rank="1"' in line]

    made = loader(range(40), 4)
    made.set_name("scraped")
    shard = made.shard(1, 2)
    list(shard), list(shard)
    eventually(lambda: scraped("samples") == [40])
    assert scraped("wait_seconds") == [pytest.approx(shard.metrics()["wait_seconds"])]
