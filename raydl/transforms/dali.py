"""The transform that runs a user's DALI operators. It needs pixels, so it ends a fused run."""

from functools import partial
from typing import TYPE_CHECKING, Any

from raydl.core import schema, tree
from raydl.core.columns import Row
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.rebinding import with_new_pixels
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.materializing import materialize
from raydl.transforms.base import (
    FieldNames,
    ImageTransform,
    for_each_leaf,
)
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.map import require_function

if TYPE_CHECKING:
    from nvidia.dali.data_node import DataNode


class Dali(ImageTransform):
    """Splice in DALI operators: `fn` takes the node of an HWC image and returns another.

    DALI's own random operators are refused. They depend on a sample's slot in a batch, so other
    world sizes would see other batches.

    Example:
        T.Dali(lambda image: nvidia.dali.fn.jpeg_compression_distortion(image, quality=30))
    """

    _record_on_columns = None  # type: ignore[assignment]  # It renders, and one sample may fail.
    _needs_the_cpu = True

    def __init__(self, fn: ops.DaliFunction, field: FieldNames = "image") -> None:
        super().__init__(field)
        self.fn = require_function(fn)
        self._define = partial(_without_random_operators, fn)

    def _check(self, fields: Schema) -> Schema:
        return for_each_leaf(self._fields, super()._check(fields), lambda *_: schema.UNKNOWN)

    def _ops(self, image: LazyImage, draws: Draws) -> list[ops.Op]:
        return [ops.Custom(self._define)]

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        def as_lazy_image(_: Path, pair: list[Tree]) -> LazyImage:
            image, pixels = pair
            return with_new_pixels(image, pixels.array, may_resize=False)

        def as_lazy_images(before: Tree, after: Tree) -> Tree:
            return tree.combine([before, after], as_lazy_image)

        samples = super()._run(samples, context)
        return materialize(samples, context.render, self._fields, then=as_lazy_images)


def _without_random_operators(define: ops.DaliFunction, image: "DataNode") -> "DataNode":
    """Calls the user's function, and searches the graph that it makes for random operators."""
    result = define(image)
    nodes = [result]
    seen: set[int] = set()
    while nodes:
        operator: Any = getattr(nodes.pop(), "source", None)
        if id(operator) in seen or not hasattr(operator, "spec"):
            continue
        seen.add(id(operator))
        kind = operator._op.schema  # noqa: SLF001  # DALI has no public way to a node's operator.
        if kind.HasRandomSeedArg():
            raise ArgumentError(
                f"DALI's {kind.Name().replace('__', '.')} draws numbers that depend on the number "
                "of ranks. Use raydl's random transforms, or choose among Dali steps with "
                "RandomChoice or RandomApply."
            )
        nodes += operator.inputs
    return result
