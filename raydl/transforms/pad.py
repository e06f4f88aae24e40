from raydl.errors import ArgumentError
from raydl.transforms import options
from raydl.transforms.pixels import ops
from raydl.transforms.pixels.picture import Picture


def padded(
    picture: Picture,
    sides: tuple[int, int, int, int],
    mode: str = "constant",
    fill: tuple[float, ...] = (0,),
) -> ops.Pad:
    """The operation that pads a picture on its left, top, right and bottom."""
    left, top, right, bottom = sides
    height, width = picture.size
    if mode in ("reflect", "symmetric"):
        skipped = mode == "reflect"
        if max(top, bottom) > height - skipped or max(left, right) > width - skipped:
            raise ValueError(f"a {height}x{width} image is too small for {mode} padding of {sides}")
    return ops.Pad(*sides, mode, fill_for(picture.kind.channels, picture.kind.dtype, fill))


def fill_for(channels: int, dtype: str, fill: tuple[float, ...]) -> tuple[float, ...]:
    if dtype == "uint8" and not all(0 <= value <= 255 for value in fill):
        raise ArgumentError(f"fill must lie between 0 and 255 for a uint8 image, not {fill}.")
    return options.for_channels("fill", fill, channels)
