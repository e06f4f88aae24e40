"""Other ways to do the same work: random-resized crop to 224, flip, and perhaps normalize."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import CORES

SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Epoch = Callable[[], Iterable[torch.Tensor]]


@dataclass
class Work:
    paths: list[str]
    labels: list[int]
    batch_size: int
    normalize: bool

    def transform(self, from_pillow: bool = False) -> v2.Compose:
        steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
        steps += [v2.PILToTensor()] if from_pillow else []
        steps += [v2.ToDtype(torch.float32, scale=True)] if self.normalize else []
        steps += [v2.Normalize(MEAN, STD, inplace=True)] if self.normalize else []
        return v2.Compose(steps)


class _Files(Dataset):
    def __init__(self, work: Work, pillow: bool) -> None:
        self.work, self.pillow, self.transform = work, pillow, work.transform(pillow)

    def __len__(self) -> int:
        return len(self.work.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.work.paths[index]
        image = Image.open(path).convert("RGB") if self.pillow else decode_image(path, "RGB")
        return self.transform(image), self.work.labels[index]


def data_loader(work: Work, pillow: bool) -> Epoch:
    loader = DataLoader(
        _Files(work, pillow), work.batch_size, True, num_workers=CORES, persistent_workers=True
    )
    return lambda: (images for images, _ in loader)


def dali_alone(work: Work) -> Epoch:
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size=work.batch_size, num_threads=CORES, device_id=None)
    with pipeline:
        jpegs, labels = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        images = fn.resize(fn.decoders.image_random_crop(jpegs), size=(SIDE, SIDE))
        scaling = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        options = scaling if work.normalize else {"dtype": types.UINT8}
        images = fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options)
        pipeline.set_outputs(images, labels)
    pipeline.build()

    def epoch() -> Iterator[torch.Tensor]:
        for _ in range(len(work.paths) // work.batch_size):
            yield torch.from_numpy(pipeline.run()[0].as_array())

    return epoch


def ray_data_as_documented(work: Work) -> Epoch:
    transform = work.transform()

    def augment(row: dict[str, Any]) -> dict[str, Any]:
        return {"image": transform(torch.tensor(row["image"]).permute(2, 0, 1)).numpy()}

    return _ray_epoch(
        ray.data.read_images(work.paths, mode="RGB", shuffle="files").map(augment), work
    )


def ray_data_tuned(work: Work) -> Epoch:
    """Only paths are shuffled, and no full-size image passes through Arrow."""
    transform = work.transform()

    def load(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images = [transform(decode_image(str(path), "RGB")) for path in rows["path"]]
        return {"image": torch.stack(images).numpy(), "label": rows["label"]}

    order = np.random.default_rng(0).permutation(len(work.paths))
    rows = [{"path": work.paths[index], "label": work.labels[index]} for index in order]
    blocks = len(rows) // (2 * work.batch_size)
    dataset = ray.data.from_items(rows, override_num_blocks=blocks).randomize_block_order()
    return _ray_epoch(dataset.map_batches(load, batch_size=work.batch_size), work)


def _ray_epoch(dataset: ray.data.Dataset, work: Work) -> Epoch:
    options = {"batch_size": work.batch_size, "prefetch_batches": 2}
    return lambda: (batch["image"] for batch in dataset.iter_torch_batches(**options))
