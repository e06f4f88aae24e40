"""A file for each image, with the objects that its Pascal VOC annotation gives it."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.core.strings import Strings
from raydl.errors import ArgumentError, DataError, PathError
from raydl.formats.coco.annotations import Annotations
from raydl.formats.small_files import contents_of
from raydl.formats.voc import annotation as voc_annotation
from raydl.formats.voc.annotation import Annotation
from raydl.formats.voc.folder import Folder
from raydl.imaging.labels.instance_files import Instances
from raydl.sources.detection import (
    DetectionSource,
    ListedDetectionData,
    check_labelled_on,
    images_below,
)
from raydl.sources.other_formats import reads
from raydl.storage.class_folders import training_split_beside
from raydl.storage.listing import File, Listing
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import Entry, Locator, Store

_NO_OBJECTS = Annotation("", (0, 0), [])


class Voc(DetectionSource):
    """Images and their XML annotations in the layout of Pascal VOC, as `Coco` gives them.

    A sample has `image` (the file's bytes), `boxes` (float32, (N, 4), xyxy), `labels` (int64) and
    `image_id` (the file's name without its extension).

    Args:
        root: The folder with `Annotations`, `JPEGImages` and `ImageSets`, or one in which each XML
            file lies beside its image.
        classes: The names in the order of their numbers. By default, those of all splits, sorted.
            For a model that keeps 0 for the background, put a name for that first.
        split: A list in `ImageSets/Main`, such as "trainval", or else a subfolder. It also takes a
            list of names, or "all".
        masks: Adds `masks`, uint8 of shape (N, H, W), from `SegmentationObject`. The border around
            an object is in no mask. `split` is then a list in `ImageSets/Segmentation`.
        difficult: Whether to keep the objects that are marked so, and add the field `difficult`.
        first_pixel: The number of an image's first row and column. In VOC it is 1, and a box from
            1 to 10 becomes one from 0 to 10. Some tools write 0, and their boxes stay as they are.
            It must be given if a box begins below 1.
        unlabelled: What an image without an XML file is: an "error", "background", or to "skip".
            With `masks=True`, "skip" also leaves out the images that have objects but no PNG.
        labelled_on: As for `Coco`.

    Example:
        voc = sources.Voc("VOC2012", split="train")
        voc.classes[voc[0]["labels"][0]]
    """

    @reads()
    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Sequence[str] | None = None,
        *,
        split: SplitArgument = None,
        masks: bool = False,
        difficult: bool = False,
        first_pixel: int | None = None,
        unlabelled: str = "error",
        labelled_on: str | None = None,
        filesystem: object = None,
    ) -> None:
        arguments.flag("masks", masks)
        arguments.flag("difficult", difficult)
        arguments.choice("first_pixel", first_pixel, (None, 0, 1))
        arguments.choice("unlabelled", unlabelled, ("error", "background", "skip"))
        check_labelled_on(labelled_on)
        choice = SplitChoice.of(split)

        store, inside = Locator(filesystem)(root)
        folder = Folder(store, inside, with_masks=masks)
        images = _images(store, folder, choice, unlabelled)
        instances = None
        if folder.masks is not None:
            images = _with_masks(images, folder.masks, unlabelled)
            instances = _instances(store, inside, images, folder.masks, difficult)
        if classes is None:
            _refuse_lone_held_out_split(store, inside)
            classes = _all_classes(folder, images)
        classes = arguments.names("classes", classes) if classes else ()
        if len(set(classes)) < len(classes):
            raise ArgumentError(f"classes names a class twice: {arguments.listed(classes)}.")
        annotations = _joined(images, classes, difficult, first_pixel)
        files = Listing.of(store, folder.images, [image.entry for image in images])
        super().__init__(VocData(files, annotations, labelled_on, instances))


class VocData(ListedDetectionData):
    source_name = "Voc"
    flag_field = "difficult"
    flagged_objects = "difficult ones"


class _Image(NamedTuple):
    id: str
    entry: Entry
    file: File | None  # That of its annotation.
    annotation: Annotation


def _images(store: Store, folder: Folder, choice: SplitChoice, unlabelled: str) -> list[_Image]:
    by_id = defaultdict(list)
    for image in images_below(store, folder.images):
        by_id[posixpath.splitext(image.path)[0]].append(image)
    ids = folder.listed_ids(choice) or folder.ids_by_name({*by_id, *folder.annotations}, choice)

    place = store.scheme + folder.images
    if lost := [id for id in ids if id not in by_id]:
        raise PathError(f"{place} has no images named {arguments.listed(lost, 3)}.")
    bare = [id for id in ids if id not in folder.annotations]
    if bare and unlabelled == "error":
        raise DataError(
            f"{len(bare):,} of {len(ids):,} images in {place} have no XML file: "
            f'{arguments.listed(bare, 3)}. Pass unlabelled="background" if they show no objects, '
            'or unlabelled="skip" to leave them out.'
        )
    if unlabelled == "skip":
        ids = [id for id in ids if id in folder.annotations]
    if not ids:
        raise DataError(f"No image of this split in {place} has an XML file.")

    contents = contents_of([folder.annotations[id] for id in ids if id in folder.annotations])
    images = []
    for id in ids:
        file = folder.annotations.get(id)
        annotation = voc_annotation.parse(next(contents), file) if file else _NO_OBJECTS
        images.append(_Image(id, _annotated(by_id[id], annotation, place), file, annotation))
    return images


def _annotated(namesakes: list[Entry], annotation: Annotation, place: str) -> Entry:
    """Files are often renamed after labelling, so <filename> counts only in case of doubt."""
    for image in namesakes:
        if len(namesakes) == 1 or posixpath.basename(image.path) == annotation.image_name:
            return image
    names = [image.path for image in namesakes]
    raise DataError(f"{place} has {arguments.listed(names)} for one annotation. Keep one of them.")


def _with_masks(images: list[_Image], masks: dict[str, File], unlabelled: str) -> list[_Image]:
    kept = [image for image in images if image.id in masks or not image.annotation.objects]
    if len(kept) < len(images) and (unlabelled != "skip" or not kept):
        bare = [image.id for image in images if image.id not in masks and image.annotation.objects]
        raise DataError(
            f"{len(bare):,} of {len(images):,} images have no PNG in SegmentationObject: "
            f'{arguments.listed(bare, 3)}. Pass unlabelled="skip" to leave them out.'
        )
    return kept


def _instances(
    store: Store, root: str, images: list[_Image], masks: dict[str, File], keeps_difficult: bool
) -> Instances:
    has_file = np.array([image.id in masks for image in images])
    files = [masks[image.id] for image in images if image.id in masks]
    entries = [Entry(file.path[len(root) :].lstrip("/"), file.size) for file in files]
    numbers = [
        number
        for image in images
        for number, each in enumerate(image.annotation.objects, 1)
        if keeps_difficult or not each.is_difficult
    ]
    return Instances(
        files=Listing.of(store, root, entries),
        file_numbers=np.where(has_file, np.cumsum(has_file) - 1, -1),
        counts=np.array([len(image.annotation.objects) for image in images]),
        numbers=np.array(numbers, np.int32),
    )


def _refuse_lone_held_out_split(store: Store, root: str) -> None:
    if training := training_split_beside(store, root):
        raise ArgumentError(
            f"By itself, {store.scheme}{root} may number the classes differently from {training}. "
            "Pass the folder above with split=, or pass classes=train.classes."
        )


def _all_classes(folder: Folder, images: list[_Image]) -> list[str]:
    """A split that lacks some classes must still number the others as all splits do."""
    names = {each.name for image in images for each in image.annotation.objects}
    parsed = {image.id for image in images}
    others = [file for id, file in folder.annotations.items() if id not in parsed]
    return sorted(names.union(*map(voc_annotation.class_names, contents_of(others), others)))


def _joined(
    images: list[_Image], classes: Sequence[str], keeps_difficult: bool, first_pixel: int | None
) -> Annotations:
    numbers = {name: number for number, name in enumerate(classes)}
    objects = []
    bounds = [0]
    for image in images:
        for each in image.annotation.objects:
            if each.name not in numbers:
                raise DataError(f"{image.file} has a {each.name!r}, which classes= does not name.")
            if first_pixel is None and min(each.corners) < 1:
                raise DataError(
                    f"{image.file} has the box {each.corners}, but VOC counts pixels from 1. Pass "
                    "first_pixel=0 if its tool counts from 0, and first_pixel=1 otherwise."
                )
            if keeps_difficult or not each.is_difficult:
                objects.append(each)
        bounds.append(len(objects))

    boxes = np.array([each.corners for each in objects], np.float32).reshape(-1, 4)
    if first_pixel != 0:
        boxes[:, :2] -= 1  # The far edge stays, since a box includes its last pixel.
    is_difficult = np.array([each.is_difficult for each in objects], bool)
    return Annotations(
        classes=Strings.of(classes),
        left_out=sum(len(image.annotation.objects) for image in images) - len(objects),
        names=Strings.of(image.entry.path for image in images),
        image_ids=Strings.of(image.id for image in images),
        sizes=np.array([image.annotation.size for image in images], np.int64),
        bounds=np.array(bounds, np.int64),
        boxes=boxes,
        labels=np.array([numbers[each.name] for each in objects], np.int64),
        is_flagged=is_difficult if keeps_difficult else None,
    )
