"""Checks a chain against the source's schema, so that a misfit is refused before any batch."""

from collections.abc import Callable

from raydl.core import schema, sound_marks, tree
from raydl.core.schema import Schema
from raydl.core.tree import Path, Sample, Tree
from raydl.imaging.labels import unbound
from raydl.imaging.lazy_image import Pixels, is_no_images
from raydl.transforms.base import Step, step_of
from raydl.transforms.decode_audio import require_clips_before_their_sounds
from raydl.transforms.internal.chain import Chain
from raydl.transforms.internal.equal_copies import refuse_equal_copies
from raydl.transforms.internal.left_behind import refuse_untouched, twins_in
from raydl.transforms.log_mel import require_matching_rates


def check(chain: Chain, fields: Schema, example: Callable[[], Sample | None]) -> Schema | None:
    """Returns the schema of the transformed samples, or `None` if it cannot be told.

    It calls `example` only where the schema is not enough, and then perhaps several times.
    """
    refuse_equal_copies(chain.everything)
    require_clips_before_their_sounds(chain.everything)
    require_matching_rates(chain.everything)
    steps = list(map(step_of, chain.everything))

    has_unbound_labels = False
    if _may_have_unbound_labels(fields, steps) and (sample := example()):
        has_unbound_labels = unbound.may_hold_labels([sample])
        fields = unbound.schema_of(sample, fields)
        twins = twins_in(sample, steps)
        if twins and (result := chain.trial(sample)):
            refuse_untouched(twins, result)

    for place in range(len(chain.steps)):
        after = chain.check_step(place, fields)
        if after is None:  # Only running the step can tell.
            result = chain.head(place + 1).trial(example())
            if result is None:
                return None
            after = _schema_of(result, before=fields)
        fields = after

    moves_labels = has_unbound_labels and any(step.moves for step in steps)
    if moves_labels or any(step.binds for step in steps):
        chain.trial(example())  # It raises if a label has lost its image.
    return fields


def _may_have_unbound_labels(fields: Schema, steps: list[Step]) -> bool:
    """Reading a sample takes time, and most schemas show that there is nothing to look for."""
    kinds = [leaf for _, leaf in tree.leaves(fields)]
    if steps and any(isinstance(kind, schema.Image) for kind in kinds):
        return True
    has_tensors = any(isinstance(kind, schema.Array) and len(kind.shape) > 1 for kind in kinds)
    return has_tensors and any(step.moves for step in steps)


def _schema_of(result: Sample, before: Schema) -> Schema:
    """Returns the schema of a trial's result, given the one from before its last step."""

    def kind_of(_: Path, leaf: object) -> schema.Leaf:
        return leaf.kind if isinstance(leaf, Pixels) else sound_marks.kind_of(leaf)

    def keep_list_of_images(path: Path, kind: schema.Leaf) -> Tree:
        # A sample without images cannot show that the field is still a list of those.
        first_item = (*path, 0)
        was_a_list = is_no_images(kind) and tree.has(before, first_item)
        if was_a_list and isinstance(tree.get(before, first_item), schema.Image):
            return tree.get(before, path)
        return kind

    found = unbound.schema_of(result, tree.map_leaves(result, kind_of))
    return tree.map_leaves(found, keep_list_of_images)
