from collections.abc import Sequence

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.transforms.internal.container import Chooser, Transforms
from raydl.transforms.internal.sharing import Shared
from raydl.transforms.internal.steps import Steps


class RandomChoice(Chooser):
    """Run one of these steps on each sample. `p` gives their weights, which are equal by default.

    `shared` says for which images that is decided together. The steps have their own.

    Example:
        T.RandomChoice([T.MixUp(0.8, num_classes=1000), T.CutMix(1.0, num_classes=1000)])
    """

    def __init__(
        self,
        transforms: Sequence[Transforms],
        p: Sequence[float] | None = None,
        *,
        shared: Shared = True,
    ) -> None:
        if not isinstance(transforms, list | tuple) or not transforms:
            raise ArgumentError(f"RandomChoice takes a list of transforms, not {transforms!r}.")
        self.transforms = [Steps(each, f"transforms[{n}]") for n, each in enumerate(transforms)]
        given = [1.0] * len(transforms) if p is None else arguments.vector("p", p).tolist()
        self.p = [arguments.number("p", share, 0) for share in given]
        if len(self.p) != len(transforms) or not sum(self.p):
            raise ArgumentError(f"p needs a weight for each transform, and one above 0, not {p}.")
        self._branches = self.transforms
        self._shares = self.p
        self._share(shared)
