"""Seeds the random generators that a user's dataset or function holds.

`seed_globals` does not reach them. Left alone, all readers would draw the same numbers, in an
order that depends on how many there are.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from raydl.core import holdings, user_code
from raydl.core.randomness import key as hashed

_round = 0  # A search holds only for the round in which it was made.


def look_again() -> None:
    """Makes all searches stale, since the user has replaced some object."""
    global _round
    _round += 1


class OwnGenerators:
    """The generators that an object holds, which are looked for at the first use in each process.

    With `only_pipelines`, it leaves all alone but those of Albumentations.
    """

    def __init__(self, holder: object, only_pipelines: bool = False) -> None:
        self._holder = holder
        self._only_pipelines = only_pipelines
        self._pipelines: list[Any] = []
        self._generators: list[Any] = []
        self._round: int | None = None
        self._has_been_used = False

    def __reduce__(self) -> tuple[object, ...]:
        return OwnGenerators, (self._holder, self._only_pipelines)

    def __bool__(self) -> bool:
        """Tells whether the object holds any."""
        if self._round != _round:
            self._search()
        return bool(self._pipelines or self._generators)

    def seed(self, key: int) -> None:
        if not self:
            return
        for number, pipeline in enumerate(self._pipelines):
            pipeline.set_random_seed((key >> 1) ^ number)
        for number, generator in enumerate(self._generators):
            _seed(generator, hashed("held", key, number))

    @contextmanager
    def borrowed(self, with_torch: bool = True) -> Iterator[None]:
        """Restores these and the global generators, which the training loop may draw from too."""
        with user_code.borrowed_globals(with_torch):
            restorers = list(map(_restorer, self._generators)) if self else []
            try:
                yield
            finally:
                for restore in restorers:
                    restore()

    def were_made_by_first_use(self) -> bool:
        """Tells, once, whether the code has just made a generator. It must then run again."""
        if self._has_been_used:
            return False
        self._has_been_used = True
        before = len(self._pipelines) + len(self._generators)
        self._search()
        return len(self._pipelines) + len(self._generators) > before

    def _search(self) -> None:
        pipelines: dict[int, Any] = {}
        generators: dict[int, Any] = {}
        for _, value in holdings.walk(self._holder, _is_pipeline):
            if _is_pipeline(value):
                pipelines[id(value)] = value
            elif _is_generator(value) and not self._only_pipelines:
                generators[id(value)] = value
        self._pipelines = list(pipelines.values())
        self._generators = list(generators.values())
        self._round = _round


def _is_pipeline(value: object) -> bool:
    library = sys.modules.get("albumentations")
    if library is None or not isinstance(value, library.BaseCompose | library.BasicTransform):
        return False
    return hasattr(value, "set_random_seed")  # From version 2 on.


def _is_generator(value: object) -> bool:
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    if not (isinstance(value, kinds) or (torch and isinstance(value, torch.Generator))):
        return False
    return not isinstance(value, random.SystemRandom) and user_code.name_of_global(value) is None


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed([key & 0xFFFFFFFF, key >> 32])
        except TypeError:  # It is no Mersenne Twister.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(key).state)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
