"""A class for each pixel, and keypoints: `python -m examples.segmentation IMAGES ANNOTATIONS`."""

import sys
from collections.abc import Sequence

import numpy as np
import torch

import raydl
from examples.scenes import FLIP_PAIRS
from raydl import collate, sources
from raydl import transforms as T

IGNORED = 255


def classes_of_pixels(sample: dict) -> dict:
    labels = sample["masks"] * sample["labels"].astype(np.uint8)[:, None, None]
    segments = labels.max(axis=0, initial=0)
    return {"image": sample["image"], "segments": segments, "keypoints": sample["keypoints"]}


def make_loader(
    coco: sources.Coco, flip_pairs: Sequence[tuple[int, int]], side: int, **options: object
) -> raydl.Loader:
    steps = [
        T.Map(classes_of_pixels),
        T.Decode(masks="segments", mask_fill=IGNORED, keypoints="keypoints", flip_pairs=flip_pairs),
        T.ScaleJitter((side, side), (0.5, 2.0)),
        T.RandomRotation(10, "bilinear"),
        T.RandomCrop(side, pad_if_needed=True),
        T.RandomHorizontalFlip(),
        T.ToFloat(),
    ]
    uneven = {"keypoints": collate.List()}
    return raydl.Loader(coco, global_batch_size=4, transform=steps, collate=uneven, **options)


if __name__ == "__main__":
    coco = sources.Coco(*sys.argv[1:], masks=True, keypoints=True)
    model = torch.nn.Conv2d(3, len(coco.classes), 3, padding=1)
    with make_loader(coco, FLIP_PAIRS, 512) as loader:
        batch = next(iter(loader))
    scores, wanted = model(batch["image"]), batch["segments"].long()
    print(f"loss {torch.nn.functional.cross_entropy(scores, wanted, ignore_index=IGNORED):.2f}")
