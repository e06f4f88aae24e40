"""Ordinary programs, in which mypy must find no error. `make lint` checks them; they never run."""

from typing import Any, NamedTuple, cast

import numpy as np
import ray.train
import torch
from typing_extensions import assert_type

import raydl
from raydl import collate, sources, testing
from raydl import transforms as T

PHOTOS = sources.ImageFolder("photos")


class Pair(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor


def make_loader() -> raydl.Loader:
    return raydl.Loader(PHOTOS, global_batch_size=8, transform=[T.Decode(), T.Resize(32)])


def step(batch: dict[str, torch.Tensor]) -> None: ...


def dicts(model: torch.nn.Module) -> None:
    for batch in raydl.Loader(PHOTOS, global_batch_size=8):
        assert_type(batch, raydl.Batch)
        assert_type(batch.valid, torch.Tensor)
        assert_type(batch.indices, torch.Tensor | Any)
        assert_type(batch.epoch, int)
        assert_type(batch.to("cuda"), raydl.Batch)
        images = batch["image"]
        images = images.to("cuda") / 255
        loss = model(images)[batch.valid].sum() / batch.global_size
        print(loss, batch.indices.tolist(), batch["name"][0].upper(), batch["cams"]["front"].shape)
        model(**batch)
        step(batch)
        batch["extra"] = {name: value.cuda() for name, value in batch.items()}
        print(batch.vaild)  # type: ignore[attr-defined]


def tuples(model: torch.nn.Module) -> None:
    for number, (images, labels) in enumerate(make_loader()):
        images = images.cuda()
        print(number, model(images) == labels)
    for batch in make_loader():
        model(batch[0], *batch[1:])
    stated: raydl.Loader[Pair] = raydl.Loader(PHOTOS, global_batch_size=8)
    assert_type(next(iter(stated)).images, torch.Tensor)


def as_pair(samples: list[Any]) -> Pair:
    raise NotImplementedError


def collated() -> None:
    by_field = raydl.Loader(PHOTOS, global_batch_size=8, collate={"boxes": collate.Padded()})
    assert_type(next(iter(by_field)), raydl.Batch)
    everywhere = raydl.Loader(PHOTOS, global_batch_size=8, collate=collate.Padded())
    assert_type(next(iter(everywhere)), raydl.Batch)
    own = raydl.Loader(PHOTOS, global_batch_size=8, collate=as_pair)
    assert_type(next(iter(own)), Pair)
    assert_type(next(iter(own.shard(0, 2).iter_torch_batches())), Pair)
    testing.check(own)


def shards() -> None:
    assert_type(next(iter(make_loader().streaming_split(2)[0])), raydl.Batch)
    shard = cast(raydl.Shard, ray.train.get_dataset_shard("train"))
    for batch in shard.iter_torch_batches(dtypes=torch.float16, drop_last=True):
        assert_type(batch, raydl.Batch)
    for pair in shard.iter_torch_batches(collate_fn=as_pair):
        assert_type(pair, Pair)
    for arrays in shard.iter_batches():
        assert_type(arrays.valid, np.ndarray)
    for frame in shard.iter_batches(batch_format="pandas"):
        frame.describe()
