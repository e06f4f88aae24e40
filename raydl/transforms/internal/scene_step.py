"""The base of the steps that work on a 3D scene or its targets."""

from abc import abstractmethod

from raydl.core.columns import Row
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError
from raydl.imaging.labels.binding import Names
from raydl.imaging.labels.bound_field import LostBinding
from raydl.transforms.base import BuiltInTransform
from raydl.transforms.internal.context import TransformContext


class SceneStep(BuiltInTransform):
    """Only a sample shows what earlier steps have bound, so a trial run checks these steps."""

    @abstractmethod
    def _check_names(self, fields: Schema) -> None: ...

    @abstractmethod
    def _change(self, sample: Sample, key: int, context: TransformContext) -> Sample: ...

    def _check(self, fields: Schema) -> None:
        self._check_names(fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        pairs = zip(samples, context.keys, strict=True)
        return [context.attempt(self._attempt, sample, key, context) for sample, key in pairs]

    def _attempt(self, sample: Sample, key: int, context: TransformContext) -> Sample:
        try:
            return self._change(sample, key, context)
        except ArgumentError as error:
            if context.is_trial:  # A trial passes over any other error, as that of a bad sample.
                raise LostBinding(str(error)) from None
            raise


def optional_fields(names: Names) -> Fields | None:
    return Fields(names) if names else None
