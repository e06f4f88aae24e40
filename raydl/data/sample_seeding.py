"""Spares a cheap dataset the seeding of generators that it never draws from.

Seeding Python's and NumPy's generators takes ten times as long as slicing a tensor does. So a
reader watches the calls that a dataset's first samples make. If those are few and leave both
alone, it seeds only torch's, and checks after each read that this has stayed true.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from raydl.core import user_code
from raydl.core.tree import Sample

_SAMPLES_WATCHED = 64
_CALLS_OF_A_CHEAP_SAMPLE = 100
# With these, code can depend on a generator and yet leave it as it was.
_PEEKING_NAMES = frozenset({"getstate", "get_state", "get_bit_generator", "_inst", "_rand"})


class SampleSeeding:
    """What one reader has learnt about one dataset's use of the global generators."""

    def __init__(self) -> None:
        self.is_watching = True
        self.needs_only_torch = False
        self._samples = 0
        self._calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the making of one sample, after its seeding."""
        if sys.getprofile():  # A thread can have only one profiler.
            yield
            return
        states = user_code.global_states()
        sys.setprofile(self._note_call)
        try:
            yield
        finally:
            sys.setprofile(None)
        self._samples += 1
        if user_code.have_changed(states, ignoring_torch=True):
            self.is_watching = False
        elif self.is_watching and self._samples == _SAMPLES_WATCHED:
            self.is_watching = False
            self.needs_only_torch = True

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        self._calls += 1
        is_costly = self._calls > _CALLS_OF_A_CHEAP_SAMPLE * (self._samples + 1)
        if is_costly or not _PEEKING_NAMES.isdisjoint(frame.f_code.co_names):
            self.is_watching = False
            sys.setprofile(None)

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
