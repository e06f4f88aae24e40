"""Other ways to do the same work: random-resized crop to 224, flip, and perhaps normalize."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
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
    normalize: bool = False
    validation: bool = False

    def transform(self, from_pillow: bool = False) -> v2.Compose:
        steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
        steps = [v2.Resize(256), v2.CenterCrop(SIDE)] if self.validation else steps
        steps += [v2.PILToTensor()] if from_pillow else []
        steps += [v2.ToDtype(torch.float32, scale=True)] if self.normalize else []
        steps += [v2.Normalize(MEAN, STD, inplace=True)] if self.normalize else []
        return v2.Compose(steps)


def open_whole(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def open_draft(path: str) -> Image.Image:
    """At a quarter of a 12-megapixel photo's width, as `max_side=1024` gives."""
    image = Image.open(path)
    image.draft("RGB", (image.width // 4, image.height // 4))
    image.load()
    return image


class _Files(Dataset):
    def __init__(self, work: Work, load: Callable[[str], Any]) -> None:
        self.work, self.load = work, load

    def __len__(self) -> int:
        return len(self.work.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.load(self.work.paths[index]), self.work.labels[index]


def data_loader(work: Work, pillow: Callable[[str], Image.Image] | None = None) -> Epoch:
    transform, decode = work.transform(bool(pillow)), pillow or partial(decode_image, mode="RGB")
    return _in_workers(work, lambda path: transform(decode(path)))


def drafting_alone(work: Work) -> Epoch:
    """With raydl's decoder, at a quarter of the size and only down to each crop's last row."""
    # Here, so that benchmarks.regression can import this module beside any release.
    from raydl.imaging import encoded
    from raydl.imaging.ops import Crop

    def decode(path: str) -> int:
        file = encoded.read_header(Path(path).read_bytes())
        window = v2.RandomResizedCrop(SIDE).make_params([torch.empty(0, 756, 1008)])
        return len(encoded.decode_with_pillow(file._replace(shrink=4), "RGB", Crop(**window)))

    return _in_workers(work, decode)


def _in_workers(work: Work, load: Callable[[str], Any]) -> Epoch:
    loader = DataLoader(
        _Files(work, load), work.batch_size, True, num_workers=CORES, persistent_workers=True
    )
    return lambda: (images for images, _ in loader)


def decoding_alone(work: Work) -> Epoch:
    """Only of each crop's region. It delivers nothing."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=work.batch_size, num_threads=CORES, device_id=None)
    with pipeline:
        jpegs, _ = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        decode = fn.decoders.image if work.validation else fn.decoders.image_random_crop
        pipeline.set_outputs(decode(jpegs))
    pipeline.build()
    return lambda: (pipeline.run()[0] for _ in range(len(work.paths) // work.batch_size))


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
    return _ray_epoch(tuned_dataset(work), work)


def tuned_dataset(work: Work) -> ray.data.Dataset:
    """Only paths are shuffled, and no full-size image passes through Arrow."""
    transform = work.transform()

    def load(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images = [transform(decode_image(str(path), "RGB")) for path in rows["path"]]
        return {"image": torch.stack(images).numpy(), "label": rows["label"]}

    order = np.random.default_rng(0).permutation(len(work.paths))
    rows = [{"path": work.paths[index], "label": work.labels[index]} for index in order]
    blocks = len(rows) // (2 * work.batch_size)
    dataset = ray.data.from_items(rows, override_num_blocks=blocks).randomize_block_order()
    return dataset.map_batches(load, batch_size=work.batch_size)


def _ray_epoch(dataset: ray.data.Dataset, work: Work) -> Epoch:
    options = {"batch_size": work.batch_size, "prefetch_batches": 2}
    return lambda: (batch["image"] for batch in dataset.iter_torch_batches(**options))
