"""Prepares masks for a step that changes their values, as `Cast` and `Lookup` do."""

from dataclasses import replace

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Path, Sample
from raydl.imaging.labels import unbound
from raydl.imaging.labels.masks import Masks
from raydl.transforms.internal.context import TransformContext


def with_mask_values(samples: list[Row], fields: Fields, context: TransformContext) -> list[Row]:
    """Within `fields`, Pillow masks become arrays, and bound ones are rendered but stay bound."""

    def rendered(_: Path, leaf: object) -> object:
        if not (isinstance(leaf, Masks) and leaf.value.recorded):
            return leaf
        (pixels,) = context.render([leaf.value])
        if isinstance(pixels, Failure):
            raise pixels.error
        return leaf.copy_with(value=replace(leaf.value, origin=pixels.array, recorded=()))

    def prepared(sample: Sample) -> Sample:
        sample = unbound.with_class_numbers(sample, fields)
        return fields.replace(sample, lambda _, part: tree.map_leaves(part, rendered))

    if not unbound.may_hold_labels(samples, Masks):
        return samples
    return [context.attempt(prepared, sample) for sample in samples]
