import math
from collections.abc import Iterator

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError, BadImage
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal import image_files

_WIDEST_RATIO = 200


class ResizeToBudget(GeometricTransform):
    """Resize to between `min_pixels` and `max_pixels`, with sides that are multiples of `multiple`.

    The aspect ratio stays as close as it can, and the sizes are those of Transformers'
    `smart_resize`. As there, an image over 200 times as long as it is wide is a bad sample.

    Args:
        multiple: The side of the square that becomes one token: the patch size, times the merge
            size if the model merges patches.

    Example:
        transform = [T.Decode(), T.ResizeToBudget(max_pixels=512 * 512, multiple=32)]
    """

    def __init__(
        self,
        max_pixels: int,
        multiple: int,
        min_pixels: int | None = None,
        interpolation: object = "bicubic",
        *,
        field: FieldNames = "image",
    ) -> None:
        super().__init__(field)
        self.multiple = arguments.integer("multiple", multiple, 1)
        self.max_pixels = arguments.integer("max_pixels", max_pixels, self.multiple**2)
        self.min_pixels = arguments.optional_integer("min_pixels", min_pixels, 1)
        self.interpolation = options.interpolation(interpolation)
        if self.min_pixels and self.min_pixels > self.max_pixels:
            raise ArgumentError(f"min_pixels={min_pixels} is more than max_pixels={max_pixels}.")

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and width that an image of this size gets."""
        if max(height, width) > _WIDEST_RATIO * min(height, width):
            raise BadImage(
                f"the image is {height}x{width}, over {_WIDEST_RATIO} times as long as it is wide"
            )
        step = self.multiple
        min_pixels = self.min_pixels or step**2
        rows = round(height / step)
        columns = round(width / step)
        pixels = rows * columns * step**2
        if pixels > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows = max(math.floor(height / shrink / step), 1)
            columns = max(math.floor(width / shrink / step), 1)
        elif pixels < min_pixels:
            growth = math.sqrt(min_pixels / (height * width))
            rows = math.ceil(height * growth / step)
            columns = math.ceil(width * growth / step)
        return rows * step, columns * step

    def count_tokens(self, images: object, root: image_files.Root = None) -> int:
        """Counts the squares of `multiple` pixels that the images will have, from their headers.

        `images` is one image or a list, in any form that `Decode` takes, with paths under `root`.
        The count holds if no other step changes their size, as `Decode(max_side=...)` may.

        Example:
            resize = T.ResizeToBudget(max_pixels=512 * 512, multiple=32, field="images")

            def cost(row):  # For `Pack`.
                return len(row["input_ids"]) + resize.count_tokens(row["images"])
        """
        files = image_files.with_files(images, image_files.as_root("root", root))
        sizes = image_files.upright_sizes(image_files.flattened(files))
        return sum(math.prod(self.output_size(*size)) for size in sizes) // self.multiple**2

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Resize(*self.output_size(*image.size), self.interpolation, antialias=True)
