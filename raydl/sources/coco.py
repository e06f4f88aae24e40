"""A file for each image, with the objects that a COCO annotation file gives it."""

import os
from contextlib import closing

from raydl.core import arguments
from raydl.errors import PathError
from raydl.formats.coco import annotations as coco_annotations
from raydl.formats.opening import open_plain
from raydl.sources.detection import DetectionData, DetectionSource, check_labelled_on
from raydl.sources.other_formats import reads
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.stores import Locator


class Coco(DetectionSource):
    """A folder of images and a COCO annotation file, in the order of the images' ids.

    A sample has `image` (the file's bytes), `boxes` (float32, (N, 4), xyxy), `labels` (int64) and
    `image_id`. A label is the file's `category_id`, and `classes[label]` is its name. Images
    without objects stay. The stated width and height tell whether a photo was labelled before or
    after its EXIF turn, and whether it has been resized since. The labels fit it in each case.

    Args:
        masks: Adds `masks`, uint8 of shape (N, H, W), with the pixels that pycocotools gives.
        keypoints: Adds `keypoints`, float32 of shape (N, K, 3): x, y and visibility.
        crowds: Whether to keep the objects that have `iscrowd=1`, and add the field `iscrowd`. By
            default they are left out, unless they are the majority, which is an error.
        missing_masks: What `masks=True` does if some objects have no segmentation: "error",
            "drop" those objects, or give them "empty" masks.
        labelled_on: "upright" or "stored": how the labelling tool showed photos with an EXIF
            orientation. It is used only where the size cannot tell, as for one that is upside down.

    Example:
        coco = sources.Coco("coco/images", "coco/annotations.json", masks=True)
        raydl.Loader(
            coco,
            global_batch_size=16,
            sampler=samplers.Bucketed(coco.aspect_ratios),
            transform=[T.Decode(boxes="boxes", per_box=["labels", "masks"], masks="masks")],
            collate=dict.fromkeys(["image", "boxes", "labels", "masks"], collate.List()),
        )
    """

    @reads("images")
    def __init__(
        self,
        images: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        masks: bool = False,
        keypoints: bool = False,
        *,
        crowds: bool | None = None,
        missing_masks: str = "error",
        labelled_on: str | None = None,
        filesystem: object = None,
    ) -> None:
        options = coco_annotations.Options(
            arguments.flag("masks", masks),
            arguments.flag("keypoints", keypoints),
            None if crowds is None else arguments.flag("crowds", crowds),
            arguments.choice("missing_masks", missing_masks, ("error", "drop", "empty")),
        )
        check_labelled_on(labelled_on)
        locate = Locator(filesystem)
        folder, file = _existing(locate, images, "folder"), _existing(locate, annotations, "file")
        with closing(Fetcher()) as fetcher, open_plain(file, fetcher) as opened:
            parsed = coco_annotations.parse(opened.read(), str(file), options)
        data = CocoData(folder.store, folder.path, parsed, labelled_on)
        if not data.has_some_images():
            raise PathError(
                f"The images that {file} names are not in {folder}: {data.file(0)} does not "
                "exist. Pass the folder that each file_name starts from."
            )
        super().__init__(data)


def _existing(locate: Locator, path: object, kind: str) -> File:
    store, inside = locate(path)
    if kind == "folder" and not store.can_list:  # Its images are looked for next.
        return File(store, inside)
    found = store.stat(inside)
    if found is None:
        raise PathError(f"{store.scheme}{inside} does not exist.")
    if (found.size is None) != (kind == "folder"):
        raise PathError(
            f"{store.scheme}{inside} is not a {kind}. Coco takes the folder of images, and then "
            "the annotation file."
        )
    return File(store, inside, found.size, found.modified)


class CocoData(DetectionData):
    source_name = "Coco"
