from collections.abc import Sequence

from raydl.core import schema
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.transforms.base import FieldNames
from raydl.transforms.to_float import ToFloat

_LARGEST_STD = 10  # A larger one would leave nothing of values between 0 and 1.


class Normalize(ToFloat):
    """Compute `(value - mean) / std` for each channel, after scaling uint8 to between 0 and 1.

    Example:
        T.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        inplace: bool = False,  # torchvision's; here there is never a copy to save.
        *,
        field: FieldNames = "image",
    ) -> None:
        super().__init__(field=field)
        self.mean = options.per_channel("mean", mean)
        self.std = options.per_channel("std", std)
        if 0 in self.std:
            raise ArgumentError(f"std must not be zero, but is {std!r}.")

    def _kind(self, before: schema.Image) -> schema.Image:
        is_for_integers = max(self.mean) > 1 or min(self.std) > _LARGEST_STD
        if is_for_integers and super()._kind(before).is_scaled:
            raise ArgumentError(
                f"pixels are scaled to between 0 and 1 first, but mean is {self.mean} and std is "
                f"{self.std}. If those are for values up to 255, divide both by 255. To normalize "
                'unscaled values, put Cast("float32") first.'
            )
        options.for_channels("mean", self.mean, before.channels)
        options.for_channels("std", self.std, before.channels)
        return schema.Image(before.channels, "float32")

    def _levels(self, before: schema.Image) -> ops.Levels:
        mean = options.for_channels("mean", self.mean, before.channels)
        std = options.for_channels("std", self.std, before.channels)
        gain = tuple(1 / s for s in std)
        bias = tuple(-m * g for m, g in zip(mean, gain, strict=True))
        normalizing = ops.Levels(gain, bias)
        to_float = super()._levels(before)
        return to_float.then(normalizing) if to_float else normalizing
