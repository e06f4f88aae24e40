"""A file for each image, with the objects that a YOLO label file gives it."""

import os
import posixpath
from collections import Counter, defaultdict

import numpy as np

from raydl.core import arguments
from raydl.core.strings import Strings
from raydl.errors import DataError, PathError
from raydl.formats.coco.annotations import Annotations
from raydl.formats.small_files import contents_of, lines_of
from raydl.formats.yolo import description as yolo_description
from raydl.formats.yolo.description import Description
from raydl.formats.yolo.labels import Objects
from raydl.sources.detection import DetectionSource, ListedDetectionData, images_below
from raydl.sources.other_formats import reads
from raydl.storage.data_files import is_hidden
from raydl.storage.listing import File, Listing
from raydl.storage.names import extension_of
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import LOCAL, Entry, Locator, Store

_LARGEST_YAML = 16 << 20


class Yolo(DetectionSource):
    """Images and their label files in the layout of Ultralytics YOLO, as `Coco` gives them.

    A sample has `image` (the file's bytes), `boxes` (float32, (N, 4), xyxy in pixels), `labels`
    (int64) and `image_id` (the file's name without its extension). A polygon gives the box around
    it. With a `kpt_shape`, there are `keypoints` too. An image without a label file has no objects.

    Args:
        data_yaml: The file that names the classes and the splits, or the folder that holds it.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        masks: Adds `masks`, uint8 of shape (N, H, W): the polygons, drawn as `Coco` draws them.
        missing_masks: What `masks=True` does if some lines are only boxes: "error", "drop" those
            objects, or give them "empty" masks.
        labelled_on: How photos with an EXIF orientation were labelled: "upright", as YOLO's
            trainer assumes, or "stored".

    Example:
        signs = sources.Yolo("signs/data.yaml", split="train")
        raydl.Loader(
            signs,
            global_batch_size=16,
            transform=[T.Decode(boxes="boxes", per_box=["labels"]), T.Resize((640, 640))],
            collate=dict.fromkeys(["boxes", "labels"], collate.List()),
        )
    """

    @reads("images", "paired")  # Without its YAML file, YOLO data looks like these.
    def __init__(
        self,
        data_yaml: str | os.PathLike[str],
        *,
        split: SplitArgument = None,
        masks: bool = False,
        missing_masks: str = "error",
        labelled_on: str = "upright",
        filesystem: object = None,
    ) -> None:
        arguments.flag("masks", masks)
        arguments.choice("missing_masks", missing_masks, ("error", "drop", "empty"))
        arguments.choice("labelled_on", labelled_on, ("upright", "stored"))
        choice = SplitChoice.of(split)
        file = _yaml_at(*Locator(filesystem)(data_yaml))
        (content,) = contents_of([file])
        description = yolo_description.parse(content, file)

        images: dict[str, Entry] = {}  # Both by the image's path.
        label_files: dict[str, File | None] = {}
        # A split repeats an image to give it more weight, but what two splits share counts once.
        counts: Counter[str] = Counter()
        for places in description.chosen_places(choice):
            in_split: Counter[str] = Counter()
            for place in map(description.locate, places):
                own = _images_of(place, description)
                images |= {image.path: image for image in own}
                label_files |= _label_files(place, [image.path for image in own])
                in_split.update(image.path for image in own)
            counts |= Counter(dict(sorted(in_split.items())))
        paths = list(counts.elements())
        root = posixpath.commonpath(list(set(map(posixpath.dirname, images))))
        below = [images[path]._replace(path=path[len(root) :].lstrip("/")) for path in paths]
        objects = Objects(description, missing_masks if masks else None)
        annotations = _annotations(below, [label_files[path] for path in paths], objects)
        super().__init__(YoloData(Listing.of(file.store, root, below), annotations, labelled_on))


class YoloData(ListedDetectionData):
    source_name = "Yolo"


def _yaml_at(store: Store, path: str) -> File:
    if not store.can_list:
        raise PathError(f"Yolo must list folders, which HTTP lacks: {store.scheme}{path}.")
    found = store.stat(path)
    if found is None:
        raise PathError(f"{store.scheme}{path} does not exist.")
    if found.size is not None:
        if found.size > _LARGEST_YAML:
            raise DataError(f"{store.scheme}{path} is too large to be the data.yaml of YOLO.")
        return File(store, path, found.size, found.modified)
    names = [posixpath.basename(entry.path) for entry in _files_in(store, path)]
    names = sorted(name for name in names if extension_of(name) in (".yaml", ".yml"))
    if "data.yaml" in names:
        names = ["data.yaml"]
    if len(names) != 1:
        raise PathError(
            "Yolo takes the YAML file that names the classes and the splits. "
            f"{store.scheme}{path} has {arguments.listed(names) or 'none'}."
        )
    return _yaml_at(store, f"{path}/{names[0]}")


def _images_of(place: File, description: Description) -> list[Entry]:
    """Returns the images in a folder, or those that a text file lists, with their whole paths."""
    if place.size is None:
        below = images_below(place.store, place.path)
        return [image._replace(path=f"{place.path}/{image.path}") for image in below]
    paths = _listed_paths(place, description)
    folders = set(map(posixpath.dirname, paths))
    existing = {file.path: file for folder in folders for file in _files_in(place.store, folder)}
    if lost := [path for path in paths if path not in existing]:
        raise PathError(f"{place} lists images that do not exist: {arguments.listed(lost, 3)}.")
    return [existing[path] for path in paths]


def _listed_paths(place: File, description: Description) -> list[str]:
    (content,) = contents_of([place])
    names = [line.strip().replace("\\", "/") for line in lines_of(content, place) if line.strip()]
    if not names:
        raise DataError(f"{place} lists no images.")
    roots = [posixpath.dirname(place.path), *description.roots()]
    if place.store is LOCAL:  # Darknet's lists start from where the trainer runs.
        roots.append(os.getcwd())
    for root in roots:
        paths = [posixpath.normpath(posixpath.join(root, name)) for name in names]
        if any(map(place.store.stat, {paths[0], paths[len(paths) // 2], paths[-1]})):
            return sorted(paths)
    raise PathError(f"The images that {place} lists, such as {names[0]!r}, do not exist.")


def _label_files(place: File, images: list[str]) -> dict[str, File | None]:
    """Returns each image's label file. It lies in `labels` in the place of the last `images`."""
    by_folder = defaultdict(list)
    for image in images:
        before, found, after = image.rpartition("/images/")
        beside = f"{before}/labels/{after}" if found else image
        by_folder[posixpath.dirname(beside)].append(image)

    label_files: dict[str, File | None] = {}
    for folder, own in by_folder.items():
        by_stem = _text_files(place.store, folder)
        stems = {image: _stem(image) for image in own}
        label_files |= {image: by_stem.get(stem) for image, stem in stems.items()}
        unused = {stem.lower(): by_stem[stem] for stem in by_stem.keys() - set(stems.values())}
        for image, stem in stems.items():
            misnamed = unused.get(stem.lower()) or unused.get(posixpath.basename(image).lower())
            if misnamed and not label_files[image]:
                raise DataError(f"{misnamed} seems to be for {image}. Rename it to {stem}.txt.")
    if not any(label_files.values()):
        raise PathError(
            f"No image of {place} has a label file: they belong in "
            f"{place.store.scheme}{next(iter(by_folder))}. If all these images are background, "
            "give one of them an empty file."
        )
    return {image: label_files[image] for image in images}


def _text_files(store: Store, folder: str) -> dict[str, File]:
    """Returns them by their names without the extension."""
    texts = (file for file in _files_in(store, folder) if extension_of(file.path) == ".txt")
    return {_stem(file.path): File(store, file.path, file.size) for file in texts}


def _files_in(store: Store, folder: str) -> list[Entry]:
    entries = store.walk(folder, is_hidden, deep=False) if store.stat(folder) else []
    return [
        each._replace(path=f"{folder}/{each.path}") for each in entries if each.size is not None
    ]


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _annotations(
    images: list[Entry], label_files: list[File | None], objects: Objects
) -> Annotations:
    contents = contents_of([file for file in label_files if file])
    bounds = [0]
    for file in label_files:
        if file:
            objects.add(next(contents), file)
        bounds.append(len(objects))
    names = [image.path for image in images]
    return Annotations(
        classes=Strings.of(objects.classes),
        left_out=0,
        names=Strings.of(names),
        image_ids=Strings.of(posixpath.splitext(name)[0] for name in names),
        sizes=np.zeros((len(names), 2), np.int64),
        bounds=np.array(bounds, np.int64),
        boxes=objects.boxes(),
        labels=objects.labels(),
        keypoints=objects.keypoints(),
        outlines=objects.outlines(),
        is_normalized=True,
    )
