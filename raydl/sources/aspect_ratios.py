"""Gives `aspect_ratios` to every source whose images are files, or members of an archive."""

from functools import cached_property

import numpy as np

from raydl.data.base import IndexedData
from raydl.errors import ArgumentError, DataError
from raydl.imaging.stored_sizes import upright_sizes


class NoImageFiles(ArgumentError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` can ask about any source."""


class WithAspectRatios:
    _data: IndexedData

    @cached_property
    def aspect_ratios(self) -> np.ndarray:
        """Each image's width divided by its height, after the EXIF turn that `Decode` applies.

        Only headers are read, and a cache on disk spares later runs that. An image without a
        usable header gets the median of the others, and is a bad sample in its turn. Of several
        image fields, it takes "image", or else the first; see `aspect_ratios_of`.

        `Coco` and `Voc` take the sizes that their annotations state, and read no header for those.
        """
        return self._all_ratios(field=None)

    def aspect_ratios_of(self, field: str) -> np.ndarray:
        """Returns the `aspect_ratios` of the images in one field, from their headers.

        Example:
            pairs = sources.PairedFiles({"image": "scans/images", "mask": "scans/masks"})
            pairs.aspect_ratios_of("mask")
        """
        return self._all_ratios(field)

    def _all_ratios(self, field: str | None) -> np.ndarray:
        ratios = self._ratios_at(np.arange(len(self._data)), field)
        is_bad = np.isnan(ratios)
        if is_bad.any():  # With a ratio that others have, it makes no group of its own.
            if is_bad.all():
                raise DataError(
                    f"No file of {self!r} both exists and has the header of an image. If its "
                    "images are in another field, name that in aspect_ratios_of(field)."
                )
            ratios[is_bad] = np.quantile(ratios[~is_bad], 0.5, method="lower")
        ratios.flags.writeable = False
        return ratios

    def _ratios_at(self, indices: np.ndarray, field: str | None) -> np.ndarray:
        """Returns NaN for a bad sample."""
        images = self._data.stored_images(indices, field)
        if images is None:
            raise NoImageFiles(
                f"{self!r} has no image files whose headers could give aspect_ratios. If it has "
                'their sizes as columns, use source.column("width") / source.column("height").'
            )
        return ratios_of_sizes(upright_sizes(images, len(indices)))


def ratios_of_sizes(sizes: np.ndarray) -> np.ndarray:
    heights, widths = sizes.T
    return np.divide(widths, heights, out=np.full(len(sizes), np.nan), where=heights > 0)


def ratios_at(source: object, indices: np.ndarray, field: str | None) -> np.ndarray:
    """Returns the ratios of some samples of any source. A user's own may state them."""
    own = getattr(type(source), "aspect_ratios", None)
    if isinstance(source, WithAspectRatios) and own is WithAspectRatios.aspect_ratios:
        return source._ratios_at(indices, field)  # noqa: SLF001
    if field is not None or not hasattr(source, "aspect_ratios"):
        raise NoImageFiles(f"{source!r} has no image files whose headers could give aspect ratios.")
    return np.asarray(source.aspect_ratios, np.float64)[indices]
