"""Stacked cameras against `torch.stack` in the loop, and `statistics` against NumPy and Pillow."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.settings import Settings
from raydl import collate, sources
from raydl import transforms as T

CAMERAS = 6
SAMPLES = 64
STEPS = 1_000_000
COMPONENTS = 14
PHOTOS = 300
SHARES = (0.01, 0.1, 0.5, 0.9, 0.99)


def races(settings: Settings) -> list[Comparison]:
    chance = np.random.default_rng(0)
    folder = settings.scratch / "cameras"
    folder.mkdir()
    for number in range(PHOTOS):
        coarse = Image.fromarray(chance.integers(256, size=(30, 40, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
    photos = sources.ImageFolder(folder)
    values = pa.array(chance.normal(size=STEPS * COMPONENTS).astype(np.float32))
    table = pa.table({"action": pa.FixedSizeListArray.from_arrays(values, COMPONENTS)})
    path = settings.scratch / "actions.parquet"
    pq.write_table(table, path, row_group_size=50_000)

    def with_numpy() -> None:
        actions = pq.read_table(path)["action"].combine_chunks().flatten().to_numpy()
        _describe(actions.reshape(-1, COMPONENTS).astype(np.float64))

    def with_pillow() -> None:
        """Histograms give all statistics, and are the quickest way that there is."""
        np.sum([Image.open(each).histogram() for each in photos.paths], axis=0)

    rows = [{"image": [photos[n + c]["image"] for c in range(CAMERAS)]} for n in range(SAMPLES)]
    steps = partial(sources.Parquet(path).statistics, "action")
    contests = {
        "Six cameras in one tensor": (
            SAMPLES,
            partial(_stacked, rows, {"image": collate.Images()}),
            ("Lists and torch.stack", partial(_stacked, rows, None)),
        ),
        "Statistics of actions": (STEPS, steps, ("NumPy, in memory", with_numpy)),
        "Statistics of photos": (
            PHOTOS,
            partial(photos.statistics, "image"),
            ("Pillow's histograms", with_pillow),
        ),
    }
    results = []
    for title, (count, ours, (peer, theirs)) in contests.items():
        rates = {"raydl": partial(_rate, count, ours), peer: partial(_rate, count, theirs)}
        results.append(compare(title, rates, peer, settings.rounds, "samples/s"))
    return results


def _describe(values: np.ndarray) -> list[np.ndarray]:
    moments = [each(values, axis=0) for each in (np.mean, np.std, np.min, np.max)]
    return [*moments, np.quantile(values, SHARES, axis=0)]


def _stacked(
    rows: list[dict[str, list[bytes]]], collators: dict[str, collate.Images] | None
) -> None:
    loader = raydl.Loader(
        rows,
        global_batch_size=8,
        transform=[T.Decode(), T.RandomResizedCrop((256, 448)), T.Normalize(0.45, 0.25)],
        collate=collators,
        readers=raydl.Readers(per_shard=0),
    )
    for batch in loader:
        if collators is None:
            torch.stack(batch["image"], 1)


def _rate(count: int, work: Callable[[], object]) -> float:
    """Each run starts with an empty cache."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        started = time.perf_counter()
        work()
        return count / (time.perf_counter() - started)
