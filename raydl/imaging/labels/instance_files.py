"""Reads PNGs whose pixels number the objects of an XML file, as in VOC's `SegmentationObject`."""

from dataclasses import dataclass

import numpy as np

from raydl.errors import BadImage, DataError
from raydl.imaging.encoded import mask_pixels
from raydl.imaging.labels.label_frame import LabelFrame
from raydl.storage.listing import File, Listing

_BORDER = 255  # It lies around each object, and belongs to none.


@dataclass(frozen=True)
class Instances:
    files: Listing
    # One entry for each image:
    file_numbers: np.ndarray  # -1 for one that has no objects, and no file.
    counts: np.ndarray  # Of the objects in its XML file, with those that are left out.
    # One entry for each object that is kept:
    numbers: np.ndarray  # Its place in the XML file, from 1.

    def file(self, image: int) -> File | None:
        number = int(self.file_numbers[image])
        return self.files[number] if number >= 0 else None

    def masks(self, content: bytes, image: int, objects: slice, frame: LabelFrame) -> np.ndarray:
        """Returns (N, H, W) masks of the photo's size."""
        file = self.file(image)
        try:
            pixels = mask_pixels(content)
        except (BadImage, OSError, SyntaxError, ValueError) as error:  # The last are Pillow's.
            raise DataError(f"{file} is cut off, damaged or no PNG: {error}") from None
        if pixels.shape not in (frame.stated, frame.size):
            raise DataError(
                f"{file} has the shape {pixels.shape}, but must hold one number for each of the "
                f"photo's {frame.size} pixels"
            )
        highest = pixels.max(where=pixels != _BORDER, initial=0)
        if highest > self.counts[image]:
            raise DataError(
                f"{file} marks an object number {highest}, but its XML file has "
                f"{self.counts[image]}. Its pixels must number those objects, from 1"
            )
        masks = (pixels == self.numbers[objects, None, None]).view(np.uint8)
        if pixels.shape == frame.size:
            return masks
        return frame.masks(masks)
