"""The sampler that gives every class the same number of draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from raydl.core import arguments
from raydl.core.labels import Groups, group
from raydl.core.permutation import cycle
from raydl.core.randomness import derive, key
from raydl.errors import ArgumentError
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler, check_covers


class Balanced(FlatSampler):
    """Classes take turns, with `per_class` samples each, however large or small they are.

    The classes' order is shuffled for every round. A class repeats no sample before all of its
    samples were drawn, across epochs too. An epoch has `num_samples`, by default `len(labels)`.

    Example:
        samplers.Balanced(photos.labels, per_class=4)
    """

    def __init__(
        self, labels: Any, num_samples: int | None = None, per_class: int = 1, shuffle: bool = True
    ) -> None:
        self._covers_source = not isinstance(labels, Groups)
        self._groups = group("labels", labels) if self._covers_source else labels
        if not len(self._groups.members):
            raise ArgumentError("Balanced needs at least one class, but got none.")
        self._starts = self._groups.starts
        wanted = arguments.optional_integer("num_samples", num_samples, 1)
        self._num_samples = wanted or len(self._groups.members)
        self._per_class = arguments.integer("per_class", per_class, 1)
        self._shuffle = arguments.flag("shuffle", shuffle)

    @classmethod
    def from_groups(
        cls,
        indices_per_class: Any,
        num_samples: int | None = None,
        per_class: int = 1,
        shuffle: bool = True,
    ) -> Self:
        """Takes a list or dict of each class's indices, which need not cover the source."""
        if isinstance(indices_per_class, Mapping):
            classes = dict(indices_per_class)
            names = np.array([str(name) for name in classes])
        else:
            classes = dict(enumerate(indices_per_class))
            names = np.arange(len(classes))
        members = []
        for name, indices in classes.items():
            members.append(arguments.integers(f"Class {name!r}", indices))
            if not len(members[-1]):
                raise ArgumentError(
                    f"Class {name!r} has 0 samples, so it cannot take its turn. Leave it out."
                )
        all_members = np.concatenate([np.empty(0, np.int64), *members])
        sizes = np.array([len(each) for each in members])
        return cls(Groups(all_members, sizes, names), num_samples, per_class, shuffle)

    def _parameters(self) -> dict[str, object]:
        return {
            "classes": self._groups.sizes,
            "members": self._groups.members,
            "num_samples": self._num_samples,
            "per_class": self._per_class,
            "shuffle": self._shuffle,
        }

    def _summary(self) -> dict[str, str]:
        return {name: value for name, value in super()._summary().items() if name != "members"}

    def _groups_of(self, indices: np.ndarray) -> np.ndarray:
        members = self._groups.members
        places = np.flatnonzero(np.isin(members, indices))
        place_of = dict(zip(members[places].tolist(), places.tolist(), strict=True))
        places = np.array([place_of[index] for index in indices.tolist()])
        return self._groups.names[np.searchsorted(self._starts, places, side="right") - 1]

    def _check(self, size: int, batch_size: int) -> None:
        if self._covers_source:
            check_covers("Balanced has {} labels", len(self._groups.members), size)
        arguments.check_in_range("Balanced", self._groups.members, size)

    def _length(self, epoch: Epoch) -> int:
        return self._num_samples

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        sizes = self._groups.sizes
        per_class = self._per_class
        # Turns are counted over all epochs. In a round, every class has one.
        turns_per_epoch = -(-self._num_samples // per_class)
        turns = places // per_class + epoch.number * turns_per_epoch
        classes = self._class_at(turns, epoch.seed)
        rounds = turns // len(sizes)
        draws = rounds * per_class + places % per_class  # Those that the class has had before.

        # Each epoch starts with a whole turn, so a class whose turn was cut short has drawn less.
        if missed := turns_per_epoch * per_class - self._num_samples:
            last_turns = np.arange(1, epoch.number + 1) * turns_per_epoch - 1
            times_cut = np.bincount(self._class_at(last_turns, epoch.seed), minlength=len(sizes))
            draws -= missed * times_cut[classes]

        keys = derive(key("balanced", epoch.seed), classes) if self._shuffle else None
        within_class = cycle(draws, sizes[classes], keys)
        return self._groups.members[self._starts[classes] + within_class]

    def _class_at(self, turns: np.ndarray, seed: int) -> np.ndarray:
        shuffle_key = key("balanced classes", seed) if self._shuffle else None
        return cycle(turns, len(self._groups.sizes), shuffle_key)
