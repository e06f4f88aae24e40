"""Spares a cheap dataset the seeding of generators that it never draws from.

Seeding Python's and NumPy's generators takes ten times as long as slicing a tensor does. So a
reader watches a dataset's first samples. If those are cheap and leave both alone, it seeds only
torch's, and checks after each read that this has stayed true.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from raydl.core import user_code
from raydl.core.tree import Sample

_SAMPLES_WATCHED = 64
_SECONDS_OF_A_CHEAP_SAMPLE = 2e-4


class SampleSeeding:
    """What one reader has learnt about one dataset's use of the global generators."""

    def __init__(self) -> None:
        self.is_watching = True
        self.needs_only_torch = False
        self._seconds: list[float] = []  # Of each sample that was watched.

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the making of one sample, after its seeding."""
        states = user_code.global_states()
        started = time.perf_counter()
        yield
        self._seconds.append(time.perf_counter() - started)
        if user_code.have_changed(states, ignoring_torch=True):
            self.is_watching = False
        elif len(self._seconds) == _SAMPLES_WATCHED:
            self.is_watching = False
            median = sorted(self._seconds)[_SAMPLES_WATCHED // 2]
            self.needs_only_torch = median < _SECONDS_OF_A_CHEAP_SAMPLE

    def read_with_torch_alone(
        self, get: Callable[[int], Sample], indices: list[int], keys: list[int]
    ) -> list[Sample]:
        """Returns the samples up to the first error, or none if another generator was used.

        Whatever is missing must be read with all generators seeded.
        """
        seed_torch = user_code.torch_generator().manual_seed
        states = user_code.global_states()
        samples = []
        with suppress(Exception):  # That sample is read again, to be retried or reported.
            for index, key in zip(indices, keys, strict=True):
                seed_torch(key)
                samples.append(get(index))
        if user_code.have_changed(states, ignoring_torch=True):
            self.needs_only_torch = False
            return []
        return samples
