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
        """From a list or dict with the indices of each class. They need not cover the source."""
        given = indices_per_class
        members = [np.empty(0, np.int64)]
        for name, indices in given.items() if isinstance(given, Mapping) else enumerate(given):
            members.append(arguments.integers(f"Class {name!r}", indices))
            if not len(members[-1]):
                raise ArgumentError(
                    f"Class {name!r} has 0 samples, so it cannot take its turn. Leave it out."
                )
        names = np.array(
            list(map(str, given)) if isinstance(given, Mapping) else range(len(members) - 1)
        )
        groups = Groups(np.concatenate(members), np.array([len(m) for m in members[1:]]), names)
        return cls(groups, num_samples, per_class, shuffle)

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
        sizes, per_class = self._groups.sizes, self._per_class
        turns_an_epoch = -(-self._num_samples // per_class)
        turns = places // per_class + epoch.number * turns_an_epoch
        classes = self._class_at(turns, epoch.seed)
        draws = turns // len(sizes) * per_class + places % per_class

        # Each epoch starts with a whole turn, so a class whose turn was cut short has drawn less.
        if missed := turns_an_epoch * per_class - self._num_samples:
            cut = self._class_at(np.arange(1, epoch.number + 1) * turns_an_epoch - 1, epoch.seed)
            draws -= missed * np.bincount(cut, minlength=len(sizes))[classes]

        keys = derive(key("balanced", epoch.seed), classes) if self._shuffle else None
        return self._groups.members[self._starts[classes] + cycle(draws, sizes[classes], keys)]

    def _class_at(self, turns: np.ndarray, seed: int) -> np.ndarray:
        rounds = key("balanced classes", seed) if self._shuffle else None
        return cycle(turns, len(self._groups.sizes), rounds)
