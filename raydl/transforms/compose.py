from raydl.core import arguments
from raydl.core.columns import Row
from raydl.core.randomness import derive
from raydl.core.schema import Schema
from raydl.transforms.base import Step
from raydl.transforms.internal.container import Container, Transforms
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps


class Compose(Container):
    """Run several steps as one. In a loader's own list, it is the same as writing them out.

    The frames of one sequence get the same draws. With `per_frame`, these steps draw anew for each.

    Example:
        T.Compose([T.RandomErasing(), T.GaussianBlur(3)], per_frame=True)
    """

    def __init__(self, transforms: Transforms, *, per_frame: bool = False) -> None:
        self.transforms = Steps(transforms, "transforms")
        self.per_frame = arguments.flag("per_frame", per_frame)
        self._branches = [self.transforms]

    def _step(self) -> Step:
        if self.per_frame:
            return super()._step()._replace(needs_places=True)
        return super()._step()._replace(stands_for=tuple(self.transforms.transforms))

    def _check(self, fields: Schema) -> Schema | None:
        return self.transforms.check_all(fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self.per_frame and context.places:
            steps = [place.step for place in context.places]
            context = context._replace(keys=derive(context.keys, steps).tolist())
        return self._run_branch(0, samples, context)
