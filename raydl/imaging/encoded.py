"""Image files: what their headers say, and Pillow's decoding of whatever DALI does not take."""

from __future__ import annotations

import io
import struct
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from raydl.core.failure import is_fault_of_sample
from raydl.core.tree import Tree
from raydl.errors import BadImage, describe
from raydl.imaging.jpeg import damage
from raydl.imaging.ops import Crop, Size

if TYPE_CHECKING:
    from PIL import Image

CHANNELS = {"RGB": 3, "BGR": 3, "RGBA": 4, "L": 1}
MAX_PIXELS = 1 << 27
_ROWS_OF_CONTEXT = 64  # Colour is stored coarsely, and is blended with that of the next blocks.
_ORIENTATION_TAG = 0x0112
_PNG_ORIENTATIONS = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp")
_UNDOING = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}
_PROGRESSIVE = 0xC2
_BASELINE_OR_PROGRESSIVE = (0xC0, 0xC1, _PROGRESSIVE)
_APP1 = 0xE1
_START_OF_SCAN = 0xDA
# Pillow knows more, but some of those run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")


class Encoded(NamedTuple):
    """Holds an image file, what its header says, and how it is to be decoded."""

    data: bytes
    size: Size  # As it decodes, before any EXIF turn.
    orientation: int
    # Where the header of a whole and ordinary JPEG gives its height. Only of such a file is it
    # safe to decode just a region; for any other this is 0.
    height_at: int = 0
    shrink: int = 1  # It is decoded this many times smaller than it is stored.
    dtype: str = "uint8"  # What it is decoded to.

    @property
    def is_progressive(self) -> bool:
        return bool(self.height_at) and self.data[self.height_at - 4] == _PROGRESSIVE

    @property
    def is_cmyk(self) -> bool:
        return bool(self.height_at) and self.data[self.height_at + 4 : self.height_at + 5] == b"\4"


class LabelledUpright(bytes):
    """An image file whose labels were drawn after it was turned as its EXIF orientation says."""


def read_header(data: bytes) -> Encoded:
    if (jpeg := _plain_jpeg(data)) is not None:
        return jpeg
    image = open_image(data)
    return Encoded(data, stored_size(image), _file_orientation(image, data))


def header_of_jpeg(start: bytes) -> Encoded | None:
    """Reads the header from a file's first bytes. Returns `None` unless they hold a JPEG's."""
    return _plain_jpeg(start + b"\xff\xd9")


def check_pixel_count(size: Size, most: int) -> None:
    if size[0] * size[1] > most:
        raise BadImage(
            f"it claims {size[0]}x{size[1]} pixels, more than Decode(max_pixels={most:,})"
        )


def stored_size(image: Image.Image) -> Size:
    """Returns the size before any EXIF turn. For a TIFF, Pillow gives the size after it."""
    is_turned = image.format == "TIFF" and _tiff_tag(image) in (5, 6, 7, 8)
    return (image.width, image.height) if is_turned else (image.height, image.width)


def orientation_of(image: Image.Image) -> int:
    """Finds the orientation as `ImageOps.exif_transpose` does. Damaged metadata counts as none."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
    except Exception:
        return 1
    return int(value) if value in range(1, 9) else 1


def _file_orientation(image: Image.Image, data: bytes) -> int:
    """Pillow would decode a PNG to look for metadata at its end, even if it has none."""
    may_have_one = image.format != "PNG" or any(mark in data for mark in _PNG_ORIENTATIONS)
    return orientation_of(image) if may_have_one else 1


def _tiff_tag(image: Image.Image) -> object:
    return getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG)


def _as_stored(image: Image.Image) -> Image.Image:
    """Pillow turns a TIFF upright as it decodes it. Here that is a step that labels follow."""
    from PIL.Image import Transpose

    if image.format != "TIFF" or (orientation := orientation_of(image)) == 1:
        return image
    return image.transpose(Transpose[_UNDOING[orientation]])


def mask_pixels(mask: bytes | Image.Image) -> np.ndarray:
    """Returns the values that a mask stores: a palette's indices, and not its colours."""
    image = open_image(mask) if isinstance(mask, bytes) else mask
    check_pixel_count((image.height, image.width), MAX_PIXELS)
    if isinstance(mask, bytes):
        damage.require_intact(mask)
    labels = np.asarray(_as_stored(image))
    if labels.dtype == bool:  # Pillow stores True as 255, which torch would count as such.
        labels = labels.view(np.uint8) > 0
    labels = labels.astype(labels.dtype.newbyteorder("="), copy=False)
    return labels.transpose(2, 0, 1) if labels.ndim == 3 else labels


def unwrapped(value: object) -> Tree:
    """Returns the file in one of Hugging Face's dicts of bytes and path, or else the value."""
    if not (isinstance(value, dict) and value.keys() == {"bytes", "path"}):
        return value
    return Path(value["path"]).read_bytes() if value["bytes"] is None else value["bytes"]


def as_pillow_image(pixels: np.ndarray) -> Image.Image:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def is_decoded_whole(file: Encoded, mode: str) -> bool:
    """Returns whether a crop saves so little that decoding all is the quicker check for damage."""
    if not file.height_at or mode not in ("RGB", "BGR") or file.dtype != "uint8":
        return False
    return file.is_progressive or file.shrink > 1


def decode_with_pillow(file: Encoded, mode: str, window: Crop) -> np.ndarray:
    if is_decoded_whole(file, mode):
        scale = min(file.shrink, damage.MOST_SHRINK)
        pixels = damage.decode_if_flawless(file.data, mode, scale)
        if pixels is not None:
            return window.cut(shrunk(pixels, file.shrink // scale))
    damage.require_intact(file.data)
    image = open_image(_without_rows_below(file, window))
    try:
        left_to_do = file.shrink
        if file.shrink > 1:  # A JPEG decoder shrinks by up to 8 itself, and skips most work then.
            width = image.width
            size = (max(width // file.shrink, 1), max(image.height // file.shrink, 1))
            drafted = image.draft(None, size)
            left_to_do //= round(width / drafted[1][2]) if drafted else 1
        elif mode == "L" and file.height_at and file.dtype == "uint8":
            image.draft("L", None)  # The luma as it is stored, which the other decoders take too.
        return window.cut(shrunk(pillow_pixels(image, mode, file.dtype), left_to_do))
    except (BadImage, MemoryError):
        raise
    except Exception as error:
        raise BadImage(f"the {image.format} image is damaged ({describe(error)})") from error


def shrunk(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Each square of `factor` pixels becomes their mean."""
    if factor == 1:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return np.atleast_3d(np.array(as_pillow_image(pixels).reduce(factor)))
    from PIL import Image

    planes = (Image.fromarray(plane).reduce(factor) for plane in pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane) for plane in planes])


def _without_rows_below(file: Encoded, window: Crop) -> bytes:
    """A JPEG whose header claims fewer rows is decoded only that far, to the same pixels."""
    at = file.height_at
    rows = (window.top + window.height) * file.shrink + _ROWS_OF_CONTEXT
    if not at or file.is_progressive or rows >= int.from_bytes(file.data[at : at + 2], "big"):
        return file.data
    return b"".join([file.data[:at], rows.to_bytes(2, "big"), memoryview(file.data)[at + 2 :]])


def pillow_pixels(image: Image.Image, mode: str, dtype: str = "uint8") -> np.ndarray:
    """Returns an HWC array in one of the modes of `CHANNELS`. Pillow may decode it only now."""
    try:
        return _converted(image, mode, dtype)
    except Exception as error:
        if isinstance(error, BadImage) or not is_fault_of_sample(error):
            raise
        kind = image.format or "Pillow"
        raise BadImage(f"the {kind} image is damaged ({describe(error)})") from error


def on_background(rgba: np.ndarray, colour: tuple[int, ...]) -> Image.Image:
    """Returns the image as it looks in front of this RGB colour."""
    from PIL import Image

    front = Image.fromarray(rgba)
    return Image.alpha_composite(Image.new("RGBA", front.size, (*colour, 255)), front)


def _converted(image: Image.Image, mode: str, dtype: str) -> np.ndarray:
    from PIL import Image

    _require_a_known_range(image)
    if dtype == "uint16" and not image.mode.startswith("I"):
        return pillow_pixels(image, mode) * np.uint16(257)
    image = _as_stored(image)
    if dtype == "uint16":
        return np.dstack([np.asarray(image).clip(0, 65535).astype(dtype)] * CHANNELS[mode])
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them.
        scaled = (np.asarray(image).clip(0, 65535).astype(np.uint32) + 128) // 257
        image = Image.fromarray(scaled.astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    wanted = "RGB" if mode == "BGR" else mode
    pixels = np.array(image if image.mode == wanted else image.convert(wanted))
    return np.ascontiguousarray(pixels[..., ::-1]) if mode == "BGR" else np.atleast_3d(pixels)


def _require_a_known_range(image: Image.Image) -> None:
    """Mode "I" also holds 16-bit PNG and PGM files, whose range is known."""
    if image.mode == "I" and image.format is None:  # Only its values can tell.
        values = np.asarray(image)
        if values.min() >= 0 and 255 < values.max() <= 65535:
            return
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise BadImage(
            f"its pixels are {'floats' if image.mode == 'F' else 'signed or 32-bit integers'}, "
            "whose range is unknown. Scale them yourself, and give Decode a uint8 or float32 array"
        )


def _without_unused_chunks(png: bytes) -> bytes:
    """Pillow refuses a PNG for a large colour profile or comment, neither of which is used."""
    kept = []
    start = 0
    at = 8  # After the signature.
    while at + 12 <= len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        kind = png[at + 4 : at + 8]
        is_comment = kind in (b"zTXt", b"iTXt") and not any(
            mark in png[at + 8 : at + 88] for mark in _PNG_ORIENTATIONS
        )
        if (kind == b"iCCP" or is_comment) and end <= len(png):
            kept.append(png[start:at])
            start = end
        at = end
    return b"".join([*kept, png[start:]])


def open_image(data: bytes) -> Image.Image:
    if data.startswith(b"\x89PNG"):
        data = _without_unused_chunks(data)
    return open_stream(io.BytesIO(data))


def open_stream(stream: IO[bytes]) -> Image.Image:
    from PIL import Image, UnidentifiedImageError

    start = stream.read(24)
    if not start:
        raise BadImage("the file is empty")
    Image.init()
    try:
        return Image.open(stream, formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise BadImage(f"it is no image of a known format; it begins {start!r}") from None
    except Exception as error:
        raise BadImage(f"the image's header is unusable ({describe(error)})") from error


def _plain_jpeg(data: bytes) -> Encoded | None:
    """Walks a JPEG's segments, at a tenth of Pillow's cost. Anything odd is left to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at = 2
    size = None
    height_at = 0
    metadata = []
    try:
        while True:
            start, marker, length = struct.unpack_from(">BBH", data, at)
            if start != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _START_OF_SCAN:
                break
            if marker in _BASELINE_OR_PROGRESSIVE:
                bits, height, width = struct.unpack_from(">BHH", data, at + 4)
                size = (height, width) if bits == 8 and height and width else None
                height_at = at + 5
            elif marker == _APP1:
                metadata.append(data[at + 4 : at + 2 + length])
            at += 2 + length
    except struct.error:
        return None
    # A file that was cut short would pass or fail depending on the region decoded.
    if size is None or data.rfind(b"\xff\xd9") < at + 2 + length:
        return None
    return Encoded(data, size, _jpeg_orientation(data, metadata), height_at)


def _jpeg_orientation(data: bytes, metadata: list[bytes]) -> int:
    """Pillow decides, except in the usual cases, which cost a tenth as much here."""
    exif = [segment[6:] for segment in metadata if segment.startswith(b"Exif\0\0")]
    usual: int | None = None
    if not exif:
        usual = 1
    elif len(exif) == 1:
        usual = _usual_orientation(exif[0])
    if usual and not any(b"tiff:Orientation" in segment for segment in metadata):
        return usual
    try:
        return orientation_of(open_image(data))
    except BadImage:  # DALI may still take it, as it does one over Pillow's limit of pixels.
        return usual or 1


def _usual_orientation(tiff: bytes) -> int | None:
    """Reads the orientation from ordinary EXIF data. Returns `None` for any other."""
    if not tiff.startswith((b"II*\0", b"MM\0*")):
        return None
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind, values, value = struct.unpack_from(order + "HHIH", tiff, at)
            if tag == _ORIENTATION_TAG:
                return value if (kind, values) == (3, 1) and 1 <= value <= 8 else None
    except struct.error:
        return None
    return 1
