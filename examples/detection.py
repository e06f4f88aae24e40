"""Three recipes for COCO: `python -m examples.detection IMAGES ANNOTATIONS`."""

import sys

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T

DECODE = T.Decode(boxes="boxes", per_box=["labels", "masks"], masks="masks")
FINISH = [T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes(), T.ToFloat()]
TARGETS = dict.fromkeys(["boxes", "labels", "masks"], collate.List())


def scale_jitter(side: int) -> list[T.Transform]:
    """As for Mask R-CNN and ViTDet."""
    crop = T.RandomCrop(side, pad_if_needed=True, fill=114)
    return [DECODE, T.ScaleJitter((side, side), (0.1, 2.0)), crop, *FINISH]


def mosaic(side: int) -> list[T.Transform]:
    """As for YOLO."""
    return [DECODE, T.Mosaic(2 * side, fill=114), T.RandomCrop(side), *FINISH]


def zoom_and_crop(side: int) -> list[T.Transform]:
    """As for SSD and RT-DETR. The images keep their shapes, so a batch of them is padded."""
    zoom = T.RandomZoomOut(fill=114, side_range=(1, 2))
    return [DECODE, zoom, T.RandomIoUCrop(), T.Resize(None, max_size=side), *FINISH]


def make_loader(coco: sources.Coco, steps: list[T.Transform], **options: object) -> raydl.Loader:
    return raydl.Loader(
        coco,
        global_batch_size=4,
        sampler=samplers.Bucketed(coco.aspect_ratios),
        transform=steps,
        collate={"image": collate.Padded(multiple=32), **TARGETS},
        **options,
    )


if __name__ == "__main__":
    for recipe in (scale_jitter, mosaic, zoom_and_crop):
        with make_loader(sources.Coco(*sys.argv[1:], masks=True), recipe(640)) as loader:
            batch = next(iter(loader))
            print(recipe.__name__, batch["image"].shape, [len(own) for own in batch["boxes"]])
