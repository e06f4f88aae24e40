from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames
from raydl.transforms.internal.policy import Limits, Policy
from raydl.transforms.internal.sharing import Shared


class RandAugment(Policy):
    """Apply `num_ops` random warps or colour steps, all of one `magnitude`. Labels follow.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.RandAugment(num_ops=2, magnitude=9)]
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: object = "nearest",
        fill: float | Sequence[float] | None = None,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        self.num_ops = arguments.integer("num_ops", num_ops)
        self.magnitude = arguments.integer("magnitude", magnitude)
        super().__init__(num_magnitude_bins, interpolation, fill, field, shared)
        if self.magnitude >= self.num_magnitude_bins:
            raise ArgumentError(f"magnitude must be below {num_magnitude_bins}, not {magnitude}.")

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        height, width = image.size
        shift = (width * 150 / 331, height * 150 / 331)
        limits = Limits(shear=0.3, shift=shift, degrees=30, factor=0.9, bits=4)
        for _ in range(self.num_ops):
            yield from self._pick(image, draws, self.magnitude, limits)
