"""Loaders whose states and batches the first release recorded, in tests/fixtures/release_1.

They use only public names, so that any release can run them. The files are stored and not written
anew, since their sizes are part of each state.
"""

import hashlib
import itertools
import json
import random
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from tests.helpers import sampler_cases

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_1"
RECORD = {"n": pa.int64(), "ids": pa.list_(pa.int64()), "word": pa.string()}
IMAGE_RECORD = {"image": pa.binary(), "label": pa.int64()}


def unpack(folder, fixtures=FIXTURES):
    with tarfile.open(fixtures / "data.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def recordings(fixtures=FIXTURES):
    return json.loads((fixtures / "states.json").read_text())


def crops(field="image"):
    return [
        T.Decode(field),
        T.RandomResizedCrop(16, field=field),
        T.RandomHorizontalFlip(field=field),
    ]


def sometimes(row):
    return row if random.random() < 0.7 else None


def most(rows):
    return rows.filter(pc.less(pc.bit_wise_and(rows["n"], 7), 6))


def own_rows(file):
    return ({"n": json.loads(line)["n"], "drawn": random.random()} for line in file if line.strip())


def own_tables(file):
    while lines := list(itertools.islice(file, 300)):
        yield pa.table({"n": [json.loads(line)["n"] for line in lines if line.strip()]})


def jitter(sample):
    return {**sample, "jitter": np.random.rand()}


def scene(photos, index):
    cam = {"image": photos[index]["image"], "boxes": [[2, 2, 30, 20], [9, 1, 12, 30]][: index % 3]}
    return {"cams": [cam, cam], "name": f"scene {index}"}


def _indexed(root):
    """Each gives a source and the loader's options."""

    def photos():
        return sources.ImageFolder(root / "photos")

    def scenes():
        folder = photos()
        return sources.Function(lambda index: scene(folder, index), len(folder))

    def torch_subset():
        return torch.utils.data.Subset(_Noisy(60), range(3, 60))

    def ray_dataset():
        import ray

        blocks = [pa.table({"n": np.arange(start, start + 15)}) for start in range(0, 120, 15)]
        return sources.RayDataset(ray.data.from_arrow(blocks))

    images, padded = {"transform": crops()}, {"collate": {"ids": collate.Padded()}}
    colours = [T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.Normalize(0.45, 0.25), T.RandomErasing()]
    table = {"n": np.arange(90, dtype=np.int32), "x": np.arange(180.0).reshape(90, 2)}
    return {
        "ImageFolder": lambda: (photos(), images),
        "ImageFolder in colour": lambda: (photos(), {"transform": [*crops(), *colours]}),
        "a split": lambda: (photos().split([0.8, 0.2], stratify="label")[0], images),
        "Concat": lambda: (sources.Concat([photos(), photos().subset(range(9))]), images),
        "WebDataset": lambda: (
            sources.WebDataset(root / "images/tar"),
            {"transform": crops("jpg")},
        ),
        "TFRecord": lambda: (sources.TFRecord(root / "images/tfrecord", IMAGE_RECORD), images),
        "Parquet images": lambda: (sources.Parquet(root / "images/parquet"), images),
        "Parquet": lambda: (sources.Parquet(root / "parquet"), padded),
        "Parquet in lanes": lambda: (
            sources.Parquet(root / "parquet"),
            {**padded, "sampler": samplers.Blocks(shuffle_buffer=64, lanes=4)},
        ),
        "Table": lambda: (sources.Table(table), {"meta": ["valid", "step"]}),
        "Table of files": lambda: (
            sources.Table(
                {"n": [*range(12)] * 3}, files={"image": f"{root}/photos/a/{{n:03}}.jpg"}
            ),
            images,
        ),
        "nested": lambda: (
            scenes(),
            {
                "transform": [T.Decode(boxes="boxes"), T.RandomResizedCrop(16), T.Map(jitter)],
                "collate": {"boxes": collate.List()},
            },
        ),
        "a torch Subset": lambda: (torch_subset(), {}),
        "RayDataset": lambda: (ray_dataset(), {}),
    }


class _Noisy:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sampler_cases.noisy(index)


def _streams(root):
    """Each gives a stream, the loader's options, and the steps before each recorded state."""
    padded = {"collate": {"ids": collate.Padded()}}
    formats = {
        "parquet": ({}, padded, 1500),
        "tfrecord": ({"columns": RECORD}, padded, 200),
        "tar": ({}, {}, 200),
        "jsonl": ({}, padded, 200),
        "csv": ({}, {}, 200),
    }
    cases = {}

    def add(name, folder, options, loading, batch_size, steps):
        def build():
            stream = sources.Stream(root / folder, **{"lanes": 2, **options})
            return stream, {"global_batch_size": batch_size, **loading}

        cases[f"stream of {name}"] = build, steps

    for format, (own, loading, batch_size) in formats.items():
        filters = [sometimes] if format == "tar" else [sources.batched(most), sometimes]
        ways = {
            "in order": ({"shuffle_buffer": 0}, (3, 13)),
            "shuffled": ({"shuffle_buffer": 3 * batch_size}, (4, 13)),
            "filtered": ({"shuffle_buffer": 2 * batch_size, "preprocess": filters}, (3, 9)),
            "repeating": ({"shuffle_buffer": 3 * batch_size, "repeat": True}, (13, 41)),
        }
        for folder in (format, f"{format}.gz", f"{format}.zst"):
            for way, (options, steps) in ways.items():
                add(f"{folder}, {way}", folder, own | options, loading, batch_size, steps)

    overlap = {"shuffle_buffer": 100, "repeat": True, "overlap": True, "preprocess": sometimes}
    add("overlapping lanes", "csv", overlap, {}, 200, (11, 40))
    add("long lines", "long", {"shuffle_buffer": 8, "lanes": 1}, {}, 4, (3, 13))
    add("your own rows", "jsonl", {"shuffle_buffer": 50, "format": own_rows}, {}, 50, (5, 30))
    add("your own tables", "jsonl", {"shuffle_buffer": 0, "format": own_tables}, {}, 200, (4, 11))
    add("uneven lanes", "csv", {"shuffle_buffer": 500, "lanes": 3}, {}, 250, (5, 16))
    add("padded ends", "csv", {"shuffle_buffer": 0, "lanes": 3}, {"last_batch": "pad"}, 250, (16,))
    add("images", "images/tar", {"shuffle_buffer": 8}, {"transform": crops("jpg")}, 4, (3, 7))
    return cases


def cases(root):
    """By name: a function that gives a source and options, and the steps before each state."""

    def with_sampler(name):
        source = sources.Function(sampler_cases.noisy, sampler_cases.SIZE)
        return source, {"sampler": sampler_cases.ALL[name]()}

    released = [name for name in sampler_cases.ALL if name not in sampler_cases.SINCE_RELEASE_1]
    return {
        **{f"sampler {n}": (lambda n=n: with_sampler(n), (2, 9)) for n in released},
        **{name: (build, (2, 9)) for name, build in _indexed(root).items()},
        **_streams(root),
    }


def make_loader(build, per_shard=0):
    source, options = build()
    readers = raydl.Readers(per_shard=per_shard)
    return raydl.Loader(source, **{"global_batch_size": 8, "seed": 3, **options}, readers=readers)


def steps_of(loader, count):
    """For each of the next batches, across epochs: its digest, and the state after it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*gets a filler")
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return [(digest(b), loader.state_dict()) for b in itertools.islice(batches, count)]


def as_released(batch):
    """The fields of a batch, without the labels that `Pack` has gained since."""
    if isinstance(batch, dict) and "segment_ids" in batch:
        return {name: value for name, value in batch.items() if name != "labels"}
    return batch


def rest_of_the_epoch(loader):
    """How many batches are full, and a digest of all rows in any order and with any padding."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*gets a filler")
        batches = list(loader)
    rows = []
    for batch in batches:
        fields = [value for name, value in as_released(batch).items() if "_mask" not in name]
        columns = [value.tolist() if torch.is_tensor(value) else value for value in fields]
        for is_valid, *values in zip(batch.valid.tolist(), *columns, strict=True):
            trimmed = [np.trim_zeros(each, "b") if type(each) is list else each for each in values]
            rows += [repr(trimmed)] * is_valid
    full = sum(int(batch.valid.sum()) == loader.batch_size for batch in batches)
    return full, hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]


def digest(batch):
    def spelled(value):
        if torch.is_tensor(value):
            return [str(value.dtype), list(value.shape), value.numpy().tobytes().hex()]
        if isinstance(value, dict):
            return [[name, spelled(part)] for name, part in value.items()]
        return list(map(spelled, value)) if isinstance(value, list | tuple) else repr(value)

    names = ("indices", "valid", "first", "global_size", "epoch", "step", "seed")
    text = json.dumps(spelled([as_released(batch), *(getattr(batch, name) for name in names)]))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
