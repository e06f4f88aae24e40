"""What a transform is told about the samples that it works on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import prefixed
from raydl.imaging.lazy_image import Render


class SamplePlace(NamedTuple):
    """Says where a sample stands in the run."""

    epoch: int
    step: int
    position: int  # In the global batch.
    is_valid: bool


class TransformContext(NamedTuple):
    """Holds what one transform needs, beside the samples, to work on a batch."""

    keys: list[int]  # The random key of each sample, which comes from its place in the run.
    # The step's number among those that are random in the same way. Others thus change no draw.
    number: int
    name: str  # For messages.
    render: Render
    places: Sequence[SamplePlace] = ()  # Only if some step needs them, and not for a lone sample.
    sample_rates: dict[tuple[str, str], int] | None = None  # The loader's, by step and field.
    is_trial: bool = False  # Whether the loader is being built, and tries its steps on a sample.

    def of(self, rows: Sequence[int]) -> "TransformContext":
        """Returns the context of only these rows."""
        places = [self.places[row] for row in rows] if self.places else ()
        return self._replace(keys=[self.keys[row] for row in rows], places=places)

    def groups(self, size: int, samples: Sequence[Row]) -> list[list[int]]:
        """Returns the rows of each group of `size` neighbours in which all are real and good."""
        found: dict[tuple[int, int, int], list[int]] = {}
        for row, (epoch, step, position, is_valid) in enumerate(self.places):
            if is_valid and not isinstance(samples[row], Failure):
                found.setdefault((epoch, step, position // size), []).append(row)
        return [rows for rows in found.values() if len(rows) == size]

    def attempt(self, change: Callable[..., Tree], sample: Tree, *arguments: object) -> Tree:
        """Returns `change(sample, ...)`, or a `Failure` that names this step."""
        if isinstance(sample, Failure):
            return sample
        result = attempt(change, sample, *arguments)
        if isinstance(result, Failure) and isinstance(result.error, ArgumentError):
            return Failure(prefixed(self.name, result.error))
        return result
