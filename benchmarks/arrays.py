"""Shuffled HDF5 and MDS against a DataLoader over each format's own reader, and their memory."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.memory import show_peak
from benchmarks.rates import endless, steady_rate
from benchmarks.settings import Settings
from benchmarks.small_batches import WITH_WORKERS, WORKERS
from raydl import sources
from testbed.bare_imports import import_bare

BATCH_SIZE = 256
ROWS = 40_000
CHUNK_ROWS = 16
PEER_CACHE_BYTES = 32 << 20  # For each worker: a quarter of the data, which must not fit.
BURST = 16
ALONE = "DataLoader, no workers"


class _Hdf5Batches:
    """Takes a list of indices, and gives h5py all at once or one by one. Labels are in memory."""

    def __init__(self, path: Path, at_once: bool) -> None:
        self._path = path
        self._at_once = at_once
        with h5py.File(path) as file:
            self._labels = file["label"][:]

    def __len__(self) -> int:
        return ROWS

    @cached_property
    def _images(self) -> h5py.Dataset:
        return h5py.File(self._path, rdcc_nbytes=PEER_CACHE_BYTES, rdcc_nslots=10_007)["image"]

    def __getitem__(self, indices: list[int]) -> dict[str, np.ndarray]:
        indices = sorted(indices)
        if self._at_once:
            images = self._images[indices]
        else:
            images = np.stack([self._images[index] for index in indices])
        return {"image": images, "label": self._labels[indices]}


def hdf5(settings: Settings) -> list[Comparison]:
    chance = np.random.default_rng(0)
    images = chance.integers(16, size=(ROWS, 32, 32, 3), dtype=np.uint8)
    layouts = {
        "in one piece": {},
        "in gzip chunks": {
            "chunks": (CHUNK_ROWS, *images.shape[1:]),
            "compression": "gzip",
            "compression_opts": 1,
        },
    }
    results = []
    for layout, options in layouts.items():
        path = settings.scratch / f"{len(results)}.h5"
        with h5py.File(path, "w") as file:
            file.create_dataset("image", data=images, **options)
            file["label"] = chance.integers(10, size=ROWS)

        batches = BatchSampler(RandomSampler(range(ROWS)), BATCH_SIZE, drop_last=False)
        build = partial(DataLoader, batch_size=None, sampler=batches)
        theirs = {
            WITH_WORKERS: build(_Hdf5Batches(path, at_once=False), **WORKERS),
            f"{WITH_WORKERS}, whole batches": build(_Hdf5Batches(path, at_once=True), **WORKERS),
            ALONE: build(_Hdf5Batches(path, at_once=False)),
        }
        ours = {"raydl": sources.ArrayFiles(path)}
        results.append(_race(f"HDF5 {layout}", ours, theirs, "image", settings))
        _show_memory(f"HDF5 {layout}", sources.ArrayFiles([path] * 10))
    return results


def mds(settings: Settings) -> list[Comparison]:
    """Mosaic decompresses shards to disk once, so its plain shards are the peer of both kinds."""
    writer_class = import_bare("streaming.base.format").MDSWriter
    tokens = np.random.default_rng(0).integers(50_000, size=(ROWS, 1024), dtype=np.int32)
    columns = {"input_ids": "ndarray:int32:1024", "id": "int", "url": "str"}
    folders = {None: settings.scratch / "plain", "zstd": settings.scratch / "zstd"}
    for codec, folder in folders.items():
        with writer_class(out=str(folder), columns=columns, compression=codec) as writer:
            for number, own in enumerate(tokens):
                writer.write({"input_ids": own, "id": number, "url": f"pages/{number}"})

    dataset = import_bare("streaming.base.local").LocalDataset(str(folders[None]))
    build = partial(DataLoader, dataset, BATCH_SIZE, shuffle=True, collate_fn=_stacked)
    theirs = {WITH_WORKERS: build(**WORKERS), ALONE: build()}
    # Ten times over, or the readers would keep every shard decompressed between epochs.
    ours = {"raydl": sources.MDS(folders[None]), "raydl, zstd": sources.MDS([folders["zstd"]] * 10)}
    result = _race("MDS", ours, theirs, "input_ids", settings)
    for folder in folders.values():
        _show_memory(f"MDS, {folder.name}", sources.MDS([folder] * 10))
    return [result]


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """It is quicker than torch's own collation, which makes a tensor of each row."""
    return {
        "input_ids": torch.from_numpy(np.stack([row["input_ids"] for row in rows])),
        "id": torch.tensor([row["id"] for row in rows]),
        "url": [row["url"] for row in rows],
    }


def _race(
    title: str,
    ours: Mapping[str, sources.Source],
    theirs: Mapping[str, DataLoader],
    field: str,
    settings: Settings,
) -> Comparison:
    def touch(batch: dict[str, Any]) -> int:
        batch[field].numpy()[::16].sum()
        return len(batch[field])

    def rate(loader: Any) -> float:
        return steady_rate(endless(loader), touch, BURST, BURST, settings.seconds)

    own = {name: raydl.Loader(each, global_batch_size=BATCH_SIZE) for name, each in ours.items()}
    contenders = {name: partial(rate, loader) for name, loader in {**theirs, **own}.items()}
    result = compare(title, contenders, WITH_WORKERS, settings.few_rounds, "rows a second")
    for loader in own.values():
        loader.close()
    return result


def _show_memory(title: str, source: sources.Source) -> None:
    loader = raydl.Loader(source, global_batch_size=BATCH_SIZE)
    show_peak(f"{title}, ten times the files", loader, steps=len(loader) // 2)
