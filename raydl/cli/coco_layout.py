"""Finds the two arguments of `Coco` from one path: the annotation file, and its images."""

import json
import posixpath
import re
from contextlib import suppress

from raydl.cli.target import Target
from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.formats.small_files import contents_of
from raydl.storage import coco_files, splits
from raydl.storage.listing import File
from raydl.storage.stores import Entry, Locator, Store

_FILE_NAME = re.compile(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)+")')
_MOST_FOLDERS = 200


def images_and_annotations(target: Target) -> tuple[str, str]:
    store, inside = Locator()(target.path)
    file = _chosen_file(store, inside, target)
    annotations = store.scheme + file.path
    folders = _folders_of_its_images(store, file)
    if len(folders) != 1:
        problem = "its images are not beside it"
        if folders:
            problem = f"its images may be those in {arguments.listed(folders)}"
        raise ArgumentError(
            f"{annotations} holds COCO annotations, but {problem}. Write "
            f'sources.Coco("FOLDER", "{annotations}"), with the folder that each file_name starts '
            "from."
        )
    return store.scheme + folders[0], annotations


def _chosen_file(store: Store, root: str, target: Target) -> Entry:
    found = coco_files.annotation_files(store, root)
    files = {each.path.removeprefix(f"{root}/"): each for each in found}
    if not files:
        raise ArgumentError(f"{target.path} holds no COCO annotation file.")
    if root in files and target.split:
        raise ArgumentError(f"{target.path} has no splits, so leave --split out.")
    # COCO's own captions and keypoints lie beside its instances, and are for the same images.
    names = [name for name in files if "instances" in posixpath.basename(name)] or list(files)
    chosen = names
    if target.split:
        chosen = [name for name in names if any(splits.is_in_split(name, s) for s in target.split)]
    if len(chosen) != 1:
        raise ArgumentError(
            f"{target.path} holds the COCO annotations {arguments.listed(names)}, and sources.Coco "
            "reads one at a time. Choose one with --split, or give its path."
        )
    return files[chosen[0]]


def _folders_of_its_images(store: Store, file: Entry) -> list[str]:
    """Returns the folders nearby that have its first image. Of several, names decide."""
    image = _first_image(store, file)
    if image is None:
        return []
    own = posixpath.dirname(file.path)
    root = posixpath.dirname(own) if posixpath.basename(own).lower() == "annotations" else own
    if store.stat(posixpath.join(root, image)):
        return [root]
    nearby = _subfolders(store, root)
    if f"{root}/images" in nearby:
        nearby += _subfolders(store, f"{root}/images")
    folders = [folder for folder in nearby if store.stat(posixpath.join(folder, image))]
    name = posixpath.basename(file.path)
    namesakes = [each for each in folders if splits.is_in_split(name, posixpath.basename(each))]
    return namesakes or folders


def _first_image(store: Store, file: Entry) -> str | None:
    (content,) = contents_of([File(store, file.path, file.size, file.modified)])
    if match := _FILE_NAME.search(content):
        with suppress(ValueError):
            return str(json.loads(match[1])).replace("\\", "/")
    return None


def _subfolders(store: Store, folder: str) -> list[str]:
    entries = coco_files.children(store, folder)
    return [each.path for each in entries if each.size is None][:_MOST_FOLDERS]
