"""Runs users' functions with the global random generators seeded, and restores those after."""

import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

GlobalStates = tuple[Any, ...]
_ONE_AT_A_TIME = threading.RLock()


def seed_globals(key: int, with_torch: bool = True) -> None:
    random.seed(key)
    np.random.seed([1, key & 0xFFFFFFFF, key >> 32])  # Without the 1, it would echo `random`.
    if with_torch:
        torch_generator().manual_seed(key)


def global_states(with_torch: bool = True) -> GlobalStates:
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"]:  # From a list, it is restored ten times as fast.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    torch = torch_generator().get_state() if with_torch else None
    return random.getstate(), numpy, torch


def restore_globals(states: GlobalStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    if states[2] is not None:
        torch_generator().set_state(states[2])


def have_changed(states: GlobalStates, ignoring_torch: bool = False) -> bool:
    """Returns whether anything has drawn from the generators since."""
    python, numpy, torch = global_states()
    if python != states[0] or pickle.dumps(numpy) != pickle.dumps(states[1]):
        return True
    return not ignoring_torch and not torch.equal(states[2])


@contextmanager
def borrowed_globals(with_torch: bool = True) -> Iterator[None]:
    with _ONE_AT_A_TIME:
        states = global_states(with_torch)
        try:
            yield
        finally:
            restore_globals(states)


def name_of_global(value: object) -> str | None:
    """Returns the library whose global generator the value is, if any."""
    if isinstance(value, random.Random | np.random.RandomState):
        return next((name for name in ("random", "numpy") if value is global_of(name)), None)
    is_of_torch = value is getattr(sys.modules.get("torch"), "default_generator", sys)
    return "torch" if is_of_torch else None


def global_of(library: str) -> object:
    if library == "torch":
        return torch_generator()
    draw: Any = random.randint if library == "random" else np.random.randint
    return draw.__self__


def torch_generator() -> Any:
    import torch  # Even if the user's code has not yet: it may do so in the middle of a call.

    return torch.default_generator  # Not torch.manual_seed, which reseeds every GPU as well.
