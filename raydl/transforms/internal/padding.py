"""What the transforms that add pixels share."""

from raydl.core import schema
from raydl.errors import ArgumentError, DataError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage


def padding_op(
    image: LazyImage,
    sides: tuple[int, int, int, int],
    mode: str = "constant",
    fill: tuple[float, ...] = (0,),
) -> ops.Pad:
    """Returns the operation that pads an image on its left, top, right and bottom."""
    left, top, right, bottom = sides
    height, width = image.size
    if mode in ("reflect", "symmetric"):
        skipped = int(mode == "reflect")  # It does not repeat the edge.
        if max(top, bottom) > height - skipped or max(left, right) > width - skipped:
            raise DataError(f"a {height}x{width} image is too small for {mode} padding of {sides}")
    return ops.Pad(*sides, mode, fill_for(image.kind, fill))


def fill_for(kind: schema.Image, fill: tuple[float, ...]) -> tuple[float, ...]:
    """Returns a fill value for each channel, and refuses one that the image cannot hold."""
    white = ops.white(kind.dtype)
    if kind.dtype != "float32" and not all(0 <= value <= white for value in fill):
        raise ArgumentError(
            f"fill must lie between 0 and {white} for a {kind.dtype} image, not {fill}."
        )
    return options.for_channels("fill", fill, kind.channels)
