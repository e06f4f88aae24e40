"""Lets transforms stand among a stream's preprocess functions."""

from collections.abc import Sequence

import numpy as np

from raydl.core.columns import Columns
from raydl.errors import ArgumentError
from raydl.streams.stages.functions import ColumnsFunction
from raydl.transforms.base import BuiltInTransform, Transform, step_of
from raydl.transforms.internal.chain import Chain
from raydl.transforms.internal.tokenizing import TokenizingTransform


class Transforms(ColumnsFunction):
    def __init__(self, transforms: Sequence[Transform], label: str) -> None:
        self._chain = Chain(transforms, label)
        for transform in self._chain.everything:
            if reason := _why_only_in_a_loader(transform):
                raise ArgumentError(
                    f"{label} holds {step_of(transform).name}, which {reason}. Put it into the "
                    "loader's transform."
                )
        tokenizers = [
            each for each in self._chain.everything if isinstance(each, TokenizingTransform)
        ]
        if tokenizers:  # Without any, the stream's fingerprint has no such entry.
            self.fingerprint = " ".join(each.fingerprint for each in tokenizers)

    def run(self, samples: Columns, keys: np.ndarray) -> Columns:
        return self._chain.run_to_values(samples, keys)

    def user_objects(self) -> list[object]:
        return self._chain.user_objects

    def lacks_sample_rates(self) -> bool:
        return self._chain.lacks_sample_rates


def _why_only_in_a_loader(transform: BuiltInTransform) -> str | None:
    step = step_of(transform)
    if step.needs_places or step.group > 1:
        return "needs the row's place in the run, and that is not known before the shuffle"
    if step.binds:
        return "binds labels to an image, and they would not follow it through later transforms"
    return None
