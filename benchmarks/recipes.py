"""The DINO, DeiT and COCO recipes of examples/, against torchvision v2 under a tuned DataLoader."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.images import BATCHES, BURST, PEER, SKIPPED, repeated
from benchmarks.normalizing import MEAN, STD, Normalizer, one_thread
from benchmarks.rates import steady_rate
from benchmarks.settings import Settings
from examples import deit, detection, dino, scenes
from raydl import sources

CLASSES, COCO_SIDE = 1000, 1024
BICUBIC = v2.InterpolationMode.BICUBIC


class _Loaded(Dataset):
    def __init__(self, length: int, load: Callable[[int], Any]) -> None:
        self._length, self._load = length, load

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._load(index)


def races(settings: Settings) -> list[Comparison]:
    return [_dino(settings), _deit(settings), _coco(settings)]


def _dino(settings: Settings) -> Comparison:
    def view(side: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> v2.Compose:
        return v2.Compose(
            [
                v2.RandomResizedCrop(side, scale, interpolation=BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(side // 20 * 2 + 1)], p=blur),
                v2.RandomSolarize(128, p=solarize),
            ]
        )

    def load(index: int) -> list[torch.Tensor]:
        image = decode_image(work.paths[index], "RGB")
        return [each(image) for each in views]

    def normalized() -> Iterator[list[torch.Tensor]]:
        for batch in theirs:
            yield [normalize(own) for normalize, own in zip(normalizers, batch, strict=True)]

    source, work = repeated(settings.photos, BATCHES, batch_size=8)
    views = [
        view(224, (0.4, 1), 1),
        view(224, (0.4, 1), 0.1, 0.2),
        *[view(96, (0.05, 0.4), 0.5)] * 6,
    ]
    theirs, normalizers = _in_workers(len(source), load, 8), [Normalizer() for _ in views]
    ours = raydl.Loader(source, global_batch_size=8, transform=dino.augmentation())
    names = dino.LARGE + dino.SMALL
    return _race(
        "DINO's 8 views", normalized, lambda: ([b[n] for n in names] for b in ours), settings
    )


def _deit(settings: Settings) -> Comparison:
    steps = v2.Compose(
        [
            v2.RandomResizedCrop(224, interpolation=BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandAugment(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
            v2.RandomErasing(0.25, value="random", inplace=True),
        ]
    )
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)]
    )

    def load(index: int) -> tuple[torch.Tensor, int]:
        return steps(decode_image(work.paths[index], "RGB")), work.labels[index]

    source, work = repeated(settings.photos, BATCHES, batch_size=32)
    theirs = _in_workers(len(source), load, 32, lambda samples: mix(*default_collate(samples)))
    ours = raydl.Loader(source, global_batch_size=32, transform=deit.augmentation(CLASSES))
    return _race(
        "The DeiT recipe",
        lambda: ([b[0]] for b in theirs),
        lambda: ([b["image"]] for b in ours),
        settings,
    )


def _coco(settings: Settings) -> Comparison:
    from pycocotools.coco import COCO

    folder, annotations = scenes.draw_coco(settings.scratch, 100, (640, 480))
    with contextlib.redirect_stdout(None):
        index = COCO(annotations)
    steps = v2.Compose(
        [
            v2.ScaleJitter((COCO_SIDE, COCO_SIDE), (0.1, 2.0)),
            v2.RandomCrop(COCO_SIDE, pad_if_needed=True, fill={tv_tensors.Image: 114, "others": 0}),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
        ]
    )

    def load(number: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        photo = index.imgs[number % 100 + 1]
        objects, size = index.imgToAnns[photo["id"]], (photo["height"], photo["width"])
        boxes = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        masks = np.array(list(map(index.annToMask, objects)), np.uint8).reshape(-1, *size)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
            "labels": torch.tensor([each["category_id"] for each in objects], dtype=torch.int64),
            "masks": tv_tensors.Mask(masks),
        }
        return steps(
            tv_tensors.Image(decode_image(str(folder / photo["file_name"]), "RGB")), target
        )

    def gather(samples: list[Any]) -> list[torch.Tensor]:
        targets = [own.data for _, target in samples for own in target.values()]
        return [default_collate([image.data for image, _ in samples]), *targets]

    source = sources.Coco(folder, annotations, masks=True).subset(np.arange(4 * BATCHES) % 100)
    theirs = _in_workers(len(source), load, 4, gather)
    # Both sides leave the images as uint8.
    uint8 = detection.scale_jitter(COCO_SIDE)[:-1]
    ours = raydl.Loader(source, global_batch_size=4, transform=uint8, collate=detection.TARGETS)
    title = f"COCO-style scale jitter to {COCO_SIDE}, with boxes and masks"
    return _race(title, lambda: theirs, lambda: ([b["image"], *b["masks"]] for b in ours), settings)


def _in_workers(
    length: int, load: Callable[[int], Any], batch_size: int, collate: Callable = default_collate
) -> DataLoader:
    options = {"num_workers": CORES, "persistent_workers": True, "collate_fn": collate}
    return DataLoader(_Loaded(length, load), batch_size, shuffle=True, **options)


def _touch(tensors: list[torch.Tensor]) -> int:
    """Reads from every page. The first tensor has a row for each sample."""
    for tensor in tensors:
        tensor.numpy().reshape(-1)[:: 4096 // tensor.element_size()].sum()
    return len(tensors[0])


def _race(
    title: str, theirs: Callable[[], Iterable], ours: Callable[[], Iterable], settings: Settings
) -> Comparison:
    def rate(epoch: Callable[[], Iterable]) -> float:
        with one_thread():
            return steady_rate(epoch(), _touch, SKIPPED, BURST, 2 * settings.seconds)

    contenders = {PEER: lambda: rate(theirs), "raydl": lambda: rate(ours)}
    return compare(title, contenders, PEER, settings.few_rounds, "samples a second")
