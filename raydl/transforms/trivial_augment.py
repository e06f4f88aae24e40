from collections.abc import Iterator, Sequence

from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames
from raydl.transforms.internal.policy import Limits, Policy
from raydl.transforms.internal.sharing import Shared


class TrivialAugmentWide(Policy):
    """Apply one random warp or colour step, of a random magnitude. Labels follow.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.TrivialAugmentWide()]
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: object = "nearest",
        fill: float | Sequence[float] | None = None,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill, field, shared)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        magnitude = draws.below(self.num_magnitude_bins)
        limits = Limits(shear=0.99, shift=(32, 32), degrees=135, factor=0.99, bits=6)
        return self._pick(image, draws, magnitude, limits)
