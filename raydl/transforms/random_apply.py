from raydl.core import arguments
from raydl.transforms.internal.container import Chooser, Transforms
from raydl.transforms.internal.sharing import Shared
from raydl.transforms.internal.steps import Steps


class RandomApply(Chooser):
    """With probability `p`, run all of these steps on a sample.

    `shared` says for which images that is decided together. The steps have their own.

    Example:
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    """

    def __init__(self, transforms: Transforms, p: float = 0.5, *, shared: Shared = True) -> None:
        self.transforms = Steps(transforms, "transforms")
        self.p = arguments.number("p", p, 0, 1)
        self._branches = [self.transforms, Steps(None)]
        self._shares = (self.p, 1 - self.p)
        self._share(shared)
