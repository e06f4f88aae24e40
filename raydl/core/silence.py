"""A sound that was padded with silence remembers its real length, so that a mask can show it."""

from typing import Any

import numpy as np

from raydl.core import schema, tree
from raydl.core.tree import Path, Tree

_MARK = "_samples_before_padding"


class PaddedSound(np.ndarray):
    """An array that can carry the mark. Slices and results of arithmetic do not inherit it."""

    def copy(self, order: Any = "C") -> Any:
        return _marked(np.array(self, order=order), real_length(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _marked, (np.asarray(self), real_length(self))


def padded(samples: np.ndarray, length: int) -> np.ndarray:
    """Cuts the last axis to `length`, or appends silence up to it."""
    real = samples.shape[-1]
    if real >= length:
        return samples[..., :length].copy()  # A view would keep the whole sound in memory.
    sound = np.zeros((*samples.shape[:-1], length), samples.dtype)
    sound[..., :real] = samples
    return _marked(sound, real)


def real_length(value: object) -> int | None:
    """Returns where the padding begins, or `None` if the value is no padded sound."""
    return getattr(value, _MARK, None)


def carried_over(before: Tree, after: Tree) -> Tree:
    """Marks the sounds that a step has replaced, if their padding still holds no signal."""
    sounds = {path: leaf for path, leaf in tree.leaves(before) if real_length(leaf) is not None}

    def carry(path: Path, new: Any) -> Any:
        is_array = isinstance(new, np.ndarray) or schema.is_tensor(new)
        if path not in sounds or not is_array or real_length(new) is not None:
            return new
        if new.shape[-1:] != sounds[path].shape[-1:]:
            return new
        length = real_length(sounds[path])
        padding = new[..., length:]
        return _marked(new, length) if (padding == padding[..., :1]).all() else new

    return tree.map_leaves(after, carry) if sounds else after


def _marked(sound: Any, length: int | None) -> Any:
    if length is None:
        return sound
    view = sound.detach() if schema.is_tensor(sound) else sound.view(PaddedSound)
    setattr(view, _MARK, length)
    return view
