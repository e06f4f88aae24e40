from collections.abc import Iterator

from raydl.core import schema
from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform


class ToFloat(ImageTransform):
    """Convert uint8 or uint16 to float32 between 0 and 1. A float image stays as it is.

    Example:
        transform = [T.Decode(), T.Resize((224, 224)), T.ToFloat()]
    """

    def __init__(self, *, field: FieldNames = "image") -> None:
        super().__init__(field)
        self._levels_by_kind: dict[schema.Image, ops.Levels | None] = {}

    def _kind(self, before: schema.Image) -> schema.Image:
        is_scaled = before.is_scaled or before.dtype != "float32"
        return schema.Image(before.channels, "float32", is_scaled=is_scaled)

    def _levels(self, before: schema.Image) -> ops.Levels | None:
        """Returns what this step does to every image of a kind."""
        if before.dtype == "float32":
            return None
        white = ops.white(before.dtype)
        return ops.Levels((1 / white,) * before.channels, (0.0,) * before.channels)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if image.kind not in self._levels_by_kind:
            self._levels_by_kind[image.kind] = self._levels(image.kind)
        if levels := self._levels_by_kind[image.kind]:
            yield levels
