from typing import Any

from raydl import arguments, schema
from raydl.errors import ArgumentError
from raydl.transforms.base import Field, Transform, Turn, for_each_leaf
from raydl.transforms.pixels import ops
from raydl.transforms.pixels.encoded import CHANNELS, read_header
from raydl.transforms.pixels.picture import Picture
from raydl.tree import Fields, Path, Tree

_UPRIGHT: dict[int, tuple[ops.Op, ...]] = {
    1: (),
    2: (ops.Flip(True, False),),
    3: (ops.Flip(True, True),),
    4: (ops.Flip(False, True),),
    5: (ops.Transpose(),),
    6: (ops.Transpose(), ops.Flip(True, False)),
    7: (ops.Transpose(), ops.Flip(True, True)),
    8: (ops.Transpose(), ops.Flip(False, True)),
}


class Decode(Transform):
    """Image files to uint8 pixels. Only the region that later steps keep is really decoded.

    Args:
        mode: "RGB", "BGR", "RGBA" or "L" (grey).
        exif: Whether to turn photos upright as their EXIF orientation says.

    Example:
        transform = [T.Decode(), T.RandomResizedCrop(224)]
    """

    def __init__(self, field: Field = "image", mode: str = "RGB", exif: bool = True) -> None:
        self.field = Fields(field)
        self.mode = arguments.choice("mode", mode, CHANNELS)
        self.exif = arguments.flag("exif", exif)
        self._kind = schema.Image(CHANNELS[self.mode])

    def _check(self, fields: Tree) -> Tree:
        def decoded(_: Path, leaf: Any) -> schema.Image:
            if leaf != schema.BYTES:
                raise ArgumentError(f"it holds {leaf}, not the bytes of an image file.")
            return self._kind

        return for_each_leaf(self.field, fields, decoded)

    def _apply(self, sample: Tree, turn: Turn) -> Tree:
        return for_each_leaf(self.field, sample, self._open)

    def _open(self, path: Path, value: Any) -> Picture:
        encoded = read_header(bytes(value))
        picture = Picture(encoded, self.mode, encoded.size, self._kind)
        for op in _UPRIGHT[encoded.orientation if self.exif else 1]:
            picture = picture.then(op)
        return picture
