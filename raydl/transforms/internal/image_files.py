"""Brings the ways in which a row names its images into one form, and reads only their sizes."""

import base64
import binascii
import os

from raydl.core import schema, tree
from raydl.core.tree import Tree
from raydl.errors import ArgumentTypeError, BadImage, DataError
from raydl.imaging import encoded, headers
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.imaging.ops import Size
from raydl.storage.lazy_file import File, LazyFile, current_opener

Root = str | os.PathLike[str] | None
_FILES_AT_ONCE = 64


def as_root(name: str, root: Root) -> str | None:
    """Checks the argument that names the folder or URI of relative paths."""
    if root is None:
        return None
    if not isinstance(root, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a folder or a URI, not {root!r:.60}.")
    text = os.fspath(root)
    return text if "://" in text else os.path.abspath(text)  # Readers may work in another folder.


def with_files(images: Tree, root: str | None = None) -> Tree:
    """Makes a `File` of each path, in lists of any depth. It reads nothing."""
    if isinstance(images, list):
        return tree.rebuild(images, [with_files(each, root) for each in images])
    if isinstance(images, dict) and images.keys() == {"bytes", "path"}:
        images = images["path"] if images["bytes"] is None else images["bytes"]
    if isinstance(images, dict):
        return {name: with_files(each, root) for name, each in images.items()}
    if not isinstance(images, str | os.PathLike):
        return images
    path = os.fspath(images)
    if path.startswith("data:image/"):
        return _inline_file(path)
    if not path:
        raise BadImage("an image's path is empty")
    if root is None or "://" in path:
        return File(path)
    return File(os.path.join(root, path))


def flattened(images: Tree) -> list[Tree]:
    """Lists the images of nested lists in order. A null in the place of the whole is no image."""
    if images is None or is_no_images(images):
        return []
    if not isinstance(images, list | tuple):
        return [images]
    found: list[Tree] = []
    for each in images:
        found += [None] if each is None else flattened(each)
    return found


def upright_sizes(images: list[Tree]) -> list[Size]:
    """Returns the size that `Decode` gives each image, after its EXIF turn. None is decoded."""
    sizes = []
    for start in range(0, len(images), _FILES_AT_ONCE):
        sizes += _upright_sizes(images[start : start + _FILES_AT_ONCE], start)
    return sizes


def _upright_sizes(images: list[Tree], first_number: int) -> list[Size]:
    files = {
        place: current_opener().open(image)
        for place, image in enumerate(images)
        if isinstance(image, File | LazyFile)
    }
    # A remote file is read whole: that is one request, and all of them are made at once.
    remote = [place for place, file in files.items() if file.is_remote]
    contents = LazyFile.read_each([files[place] for place in remote])
    values = dict(enumerate(images)) | files | dict(zip(remote, contents, strict=True))

    sizes = []
    for place, value in values.items():
        if isinstance(value, DataError):
            raise value
        try:
            sizes.append(_upright_size(value))
        except BadImage as error:
            image = images[place]
            name = repr(image) if isinstance(image, File) else f"image {first_number + place}"
            raise BadImage(f"{name}: {error}") from None
    return sizes


def _upright_size(image: Tree) -> Size:
    if image is None:
        raise BadImage("the image is missing (null)")
    if isinstance(image, LazyFile):
        return headers.upright_size(image)
    if isinstance(image, bytes | bytearray | memoryview):
        header = encoded.read_header(bytes(image))
        return headers.turned(header.size, header.orientation)
    if schema.is_pillow_image(image):
        return headers.turned(encoded.stored_size(image), encoded.orientation_of(image))
    return LazyImage.of(image).size


def _inline_file(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(";base64,")[2])
    except binascii.Error as error:
        raise BadImage(f"the image's data URI is damaged ({error})") from None
