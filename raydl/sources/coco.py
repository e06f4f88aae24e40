import os
from contextlib import closing

import numpy as np

from raydl.core import arguments
from raydl.errors import PathError
from raydl.formats import coco_annotations
from raydl.formats.coco import CocoData
from raydl.formats.opening import open_plain
from raydl.sources.base import BuiltInSource
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.stores import Locator

_IMAGES_LOOKED_FOR = 16


class Coco(BuiltInSource):
    """A folder of images and a COCO annotation file, in the order of the images' ids.

    A sample has `image` (the file's bytes), `boxes` (float32, (N, 4), xyxy), `labels` (int64) and
    `image_id`. A label is the file's `category_id`, and `classes[label]` is its name. Images
    without objects stay. Crowd regions are left out, since they are not objects to detect.

    Args:
        masks: Adds `masks`, uint8 of shape (N, H, W), with the pixels that pycocotools gives.
        keypoints: Adds `keypoints`, float32 of shape (N, K, 3): x, y and visibility.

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

    def __init__(
        self,
        images: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        masks: bool = False,
        keypoints: bool = False,
        *,
        filesystem: object = None,
    ) -> None:
        masks, keypoints = arguments.flag("masks", masks), arguments.flag("keypoints", keypoints)
        locate = Locator(filesystem)
        folder, file = _existing(locate, images, "folder"), _existing(locate, annotations, "file")
        with closing(Fetcher()) as fetcher, open_plain(file, fetcher) as opened:
            parsed = coco_annotations.parse(opened.read(), str(file), masks, keypoints)
        data = CocoData(folder.store, folder.path, parsed)
        some = map(data.file, range(0, len(data), max(len(data) // _IMAGES_LOOKED_FOR, 1)))
        if not any(image.store.stat(image.path) for image in some):
            raise PathError(
                f"The images that {file} names are not in {folder}: {data.file(0)} does not "
                "exist. Pass the folder that each file_name starts from."
            )
        super().__init__(data)
        self.classes = list(parsed.classes)
        self._sizes = parsed.sizes

    @property
    def aspect_ratios(self) -> np.ndarray:
        """Each image's width divided by its height, as the annotations state them."""
        return self._sizes[:, 1] / self._sizes[:, 0]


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
