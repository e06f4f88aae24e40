"""Other ways to do the same work: random-resized crop to 224, flip, and perhaps normalize."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import CORES
from benchmarks.normalizing import MEAN, STD, Normalizer, one_thread
from benchmarks.ray_data import to_the_end

SIDE = 224
TASKS_A_CORE = 2  # For Ray Data. With one, a core idles while its next task is scheduled.
Epoch = Callable[[], Iterable[torch.Tensor]]


@dataclass
class Work:
    paths: list[str]
    labels: list[int]
    batch_size: int
    normalize: bool = False
    validation: bool = False

    def transform(self) -> v2.Compose:
        """To uint8, which is a quarter as much to stack and to send."""
        if self.validation:
            return v2.Compose([v2.Resize(256), v2.CenterCrop(SIDE)])
        return v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

    def epoch(self, batches: Callable[[], Iterator[torch.Tensor]]) -> Epoch:
        """Adds the consumer's share of the work to a generator of uint8 batches."""
        finish = Normalizer() if self.normalize else lambda images: images

        def finished() -> Iterator[torch.Tensor]:
            with one_thread(), contextlib.closing(batches()) as source:
                yield from map(finish, source)

        return finished

    def first(self, batches: int) -> "Work":
        count = batches * self.batch_size
        return replace(self, paths=self.paths[:count], labels=self.labels[:count])


class _Files(Dataset):
    def __init__(self, work: Work, load: Callable[[str], Any]) -> None:
        self.work, self.load = work, load

    def __len__(self) -> int:
        return len(self.work.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.load(self.work.paths[index]), self.work.labels[index]


def in_workers(work: Work, load: Callable[[str], Any]) -> Epoch:
    loader = DataLoader(
        _Files(work, load), work.batch_size, True, num_workers=CORES, persistent_workers=True
    )
    return work.epoch(lambda: (images for images, _ in loader))


def data_loader(work: Work) -> Epoch:
    transform = work.transform()
    return in_workers(work, lambda path: transform(decode_image(path, "RGB")))


def data_loader_from_memory(work: Work) -> Epoch:
    """Its forked workers share the decoded images, in the layout that resizes fastest."""
    transform = work.transform()
    decoded = {path: decode_image(path, "RGB") for path in set(work.paths)}
    return in_workers(work, lambda path: transform(decoded[path]))


def data_loader_drafting(work: Work) -> Epoch:
    """Decodes a 12-megapixel photo at a quarter of its width, as `max_side=1024` does."""
    crop, flip = v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()

    def load(path: str) -> torch.Tensor:
        image = Image.open(path)
        image.draft("RGB", (image.width // 4, image.height // 4))
        top, left, height, width = crop.get_params(image, crop.scale, crop.ratio)
        # Cropped first, since getting pixels out of Pillow is slow.
        pixels = np.array(image.crop((left, top, left + width, top + height)))
        return flip(v2.functional.resize(torch.from_numpy(pixels).permute(2, 0, 1), [SIDE, SIDE]))

    return in_workers(work, load)


def dali_alone(work: Work) -> Epoch:
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size=work.batch_size, num_threads=CORES, device_id=None)
    with pipeline:
        jpegs, labels = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        if work.validation:
            images = fn.resize(fn.decoders.image(jpegs), resize_shorter=256)
            options = {"crop": (SIDE, SIDE)}
        else:
            images = fn.resize(fn.decoders.image_random_crop(jpegs), size=(SIDE, SIDE))
            options = {"mirror": fn.random.coin_flip()}
        scaling = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        options |= scaling if work.normalize else {"dtype": types.UINT8}
        pipeline.set_outputs(fn.crop_mirror_normalize(images, **options), labels)
    pipeline.build()

    def epoch() -> Iterator[torch.Tensor]:
        for _ in range(len(work.paths) // work.batch_size):
            yield torch.from_dlpack(pipeline.run()[0].as_tensor())

    return epoch


def ray_data(work: Work, tasks_a_core: int = TASKS_A_CORE) -> Epoch:
    dataset = ray_dataset(
        work.first(24 * CORES), tasks_a_core
    )  # Short, since every pass is finished.

    def batches() -> Iterator[torch.Tensor]:
        # A block is a batch, so the consumer copies nothing.
        for block in to_the_end(dataset.iter_batches(batch_size=None, prefetch_batches=2)):
            yield torch.from_numpy(block["image"])

    return work.epoch(batches)


def ray_dataset(work: Work, tasks_a_core: int = TASKS_A_CORE) -> ray.data.Dataset:
    """Only paths are shuffled, and no full-size image passes through Arrow."""
    transform = work.transform()

    def load(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images = [transform(decode_image(str(path), "RGB")) for path in rows["path"]]
        return {"image": torch.stack(images).numpy(), "label": rows["label"]}

    order = np.random.default_rng(0).permutation(len(work.paths))
    rows = [{"path": work.paths[index], "label": work.labels[index]} for index in order]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows) // work.batch_size)
    return dataset.map_batches(load, batch_size=None, num_cpus=1 / tasks_a_core)
