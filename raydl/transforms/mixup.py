from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.internal.pair_mixing import PairMixing


class MixUp(PairMixing):
    """Blend each image with its neighbour's, by a share drawn from Beta(`alpha`, `alpha`).

    Positions 0 and 1 of the global batch are a pair, and so on. The label becomes `num_classes`
    floats, mixed alike. A sample without a real, good partner stays as it is.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.ToFloat(), T.MixUp(0.2, num_classes=1000)]
    """

    def _op(self, partner: LazyImage, share: float, draws: Draws) -> tuple[ops.Op, float]:
        return partner.as_partner(share), share
