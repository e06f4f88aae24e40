"""Decides whether a JPEG is damaged, alike for every back end and every crop.

libjpeg makes up the pixels that a file lacks and only warns, and DALI and Pillow drop its warnings.
simplejpeg raises the first one. The native kernels are a short cut: they vouch for most files, and
never condemn one.
"""

import io
import re

import numpy as np
import simplejpeg

from raydl.errors import BadImage
from raydl.imaging import native
from raydl.imaging.jpeg import indexes
from raydl.imaging.jpeg.structure import END, START, JpegStructure

_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")
_FEW_STRAY_BYTES = 64
_WRONG_PIXELS = ("Corrupt JPEG data", "Inconsistent progression")
_READ_AHEAD = bytes(16)  # libjpeg fetches a few bytes more than it uses.
MOST_SHRINK = 8  # The largest factor by which libjpeg shrinks an image itself.


def require_intact(data: bytes) -> None:
    """Raises `BadImage` if the file is a JPEG whose coded data is incomplete or unreadable."""
    if not data.startswith(START):
        return
    if native.IS_BUILT and _is_vouched_for(data):
        return
    if not _first_complaint(data):
        return
    if damage := _find_damage(JpegStructure(data)):
        raise BadImage(f"the JPEG image is damaged ({damage})")


def decode_if_flawless(data: bytes, mode: str, shrink: int) -> np.ndarray | None:
    """Decodes and checks a whole JPEG in one pass. Returns `None` if libjpeg has any complaint."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        # The scale is chosen by the size that it gives, which is ambiguous for a tiny image.
        if colours not in ("YCbCr", "Gray") or min(height, width) < MOST_SHRINK:
            return None
        return simplejpeg.decode_jpeg(
            data, mode, min_height=-(-height // shrink), min_width=-(-width // shrink)
        )
    except (ValueError, KeyError):  # It has no name for some kinds of subsampling.
        return None


def _is_vouched_for(data: bytes) -> bool:
    """Returns whether the native decoder finds the file sound, or has done so before."""
    key = indexes.key_of(data)
    index = indexes.of_process.get(key) or native.kernels().make_index(data)
    if index:
        indexes.of_process.add(key, index)
    return bool(index)


def _first_complaint(data: bytes) -> str | None:
    """Returns libjpeg's first warning or error, if it has one."""
    try:
        # Even the smallest grey image takes all of the coded data.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return None


def _find_damage(jpeg: JpegStructure) -> str | None:
    """Describes the damage, if there is any. A harmless complaint may hide those that follow."""
    if jpeg.ends_in_zeros:
        return "zeros have replaced its end"
    tidied = jpeg.to_bytes()
    complaint = _first_complaint(tidied)
    if complaint is None:
        return None
    if stray := _STRAY_BYTES.search(complaint):
        # Neither sign is enough by itself: a plain background may be coded as zeros.
        if int(stray[1]) > _FEW_STRAY_BYTES and jpeg.has_a_hole():
            return "zeros have replaced some of its data"
    elif complaint.startswith(_WRONG_PIXELS):
        return complaint
    elif refusal := _pillows_refusal(tidied, jpeg.is_one_scan):
        return refusal
    # The stray bytes may be the end of a part whose beginning is lost.
    try:
        if jpeg.lacks_a_scan():
            return "one of its scans is missing"
        if jpeg.lacks_a_restart():
            return "some of its restart markers are missing"
    except (ValueError, LookupError, ZeroDivisionError):
        return "the header of one of its scans is malformed"
    return None


def _pillows_refusal(data: bytes, is_one_scan: bool) -> str | None:
    """Returns Pillow's error for a file that simplejpeg cannot judge, as with rare subsampling."""
    from PIL import Image, JpegImagePlugin

    if is_one_scan:  # Without an end marker, libjpeg asks for more data and makes none up.
        data = data.removesuffix(END) + _READ_AHEAD
    try:
        header = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        # Unlike `load`, this does not heed `ImageFile.LOAD_TRUNCATED_IMAGES`.
        Image.frombytes(header.mode, header.size, data, "jpeg", header.mode, "")
    except (ValueError, OSError, SyntaxError) as error:
        return str(error)
    return None
