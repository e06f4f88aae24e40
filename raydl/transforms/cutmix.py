import math

from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.internal.pair_mixing import PairMixing


class CutMix(PairMixing):
    """Paste a rectangle of the neighbour's image into each, and mix the labels by its area.

    Pairs and labels are as in `MixUp`.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.CutMix(1.0, num_classes=1000)]
    """

    def _op(self, partner: LazyImage, share: float, draws: Draws) -> tuple[ops.Op, float]:
        spans = []
        for side in partner.size:
            centre = draws.below(side)
            reach = int(0.5 * math.sqrt(1 - share) * side)
            spans.append(range(max(centre - reach, 0), min(centre + reach, side)))
        rows, columns = spans
        window = ops.Crop(rows.start, columns.start, len(rows), len(columns))
        exact_share = 1 - len(rows) * len(columns) / math.prod(partner.size)
        return partner.as_partner(exact_share, window), exact_share
