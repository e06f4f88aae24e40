"""The sampler that fills each batch equally from several parts of a source."""

import math
from typing import Any

import numpy as np

from raydl.core import arguments
from raydl.core.permutation import cycle, permute
from raydl.core.randomness import derive, key
from raydl.errors import ArgumentError, warn
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler, check_covers, positive_sizes


class Domains(FlatSampler):
    """Each batch holds equal groups from all domains, or from `per_batch` random ones.

    The source holds the domains one after another; `sizes` is their sizes, or that source. An
    epoch ends with the last full group of the "shortest" or the "longest" domain, and domains
    that run out before then are shuffled and used again. By default it is the shortest, unless
    an epoch would then see less than a tenth of the source.

    Example:
        samplers.Domains([len(real), len(synthetic)], until="longest")
    """

    slicing = "strided"  # So that every rank gets a part of every group.
    _batch_structure = "divides each batch into equal groups"

    def __init__(self, sizes: Any, per_batch: int | None = None, until: str | None = None) -> None:
        if hasattr(sizes, "cumulative_sizes"):  # torch's ConcatDataset.
            sizes = np.diff(sizes.cumulative_sizes, prepend=0)
        self._sizes = positive_sizes("Domain", getattr(sizes, "sizes", sizes))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._per_batch = arguments.optional_integer("per_batch", per_batch, 1) or len(self._sizes)
        if self._per_batch > len(self._sizes):
            raise ArgumentError(
                f"per_batch={per_batch} needs that many domains, but there are {len(self._sizes)}."
            )
        self._until = arguments.choice("until", until or "shortest", ("shortest", "longest"))
        self._states_until = until is not None

    def _parameters(self) -> dict[str, object]:
        return {"sizes": self._sizes, "per_batch": self._per_batch, "until": self._until}

    def _groups_of(self, indices: np.ndarray) -> np.ndarray:
        return np.char.mod("domain %d", np.searchsorted(self._starts, indices, side="right") - 1)

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("The domains add up to {} samples", int(self._sizes.sum()), size)
        group, odd = divmod(batch_size, self._per_batch)
        if odd:
            raise ArgumentError(
                f"global_batch_size={batch_size} does not divide into {self._per_batch} equal "
                f"groups. Use a multiple, such as {(group + 1) * self._per_batch}."
            )
        decisive = int(self._sizes.argmin() if self._until == "shortest" else self._sizes.argmax())
        which = f"Domain {decisive}, the {self._until}, has {self._sizes[decisive]} samples"
        if self._sizes[decisive] < group:
            other = ', or set until="longest"' if self._sizes.max() >= group else ""
            raise ArgumentError(
                f"{which}, fewer than one group of {group}. Lower global_batch_size{other}."
            )
        if 10 * self._sizes[decisive] * len(self._sizes) < size and not self._states_until:
            raise ArgumentError(
                f"{which}, so an epoch would end before a tenth of all {size} is seen. Set "
                'until="longest" to recycle small domains, or until="shortest" if you mean that.'
            )

    def _check_world(self, batch_size: int, world_size: int) -> None:
        if (group := batch_size // self._per_batch) < world_size:
            warn(
                f"A group of {group} is smaller than the world of {world_size}, so not every rank "
                f"sees every domain. global_batch_size={world_size * self._per_batch} would do."
            )

    def _length(self, epoch: Epoch) -> int:
        """The epoch ends with the step that has the deciding domain's last full group."""
        group = epoch.batch_size // self._per_batch
        full_groups = self._sizes // group
        deciding = np.min if self._until == "shortest" else np.max
        rounds = int(deciding(full_groups))
        last_rounds_turns = (rounds - 1) * len(self._sizes) + np.arange(len(self._sizes))
        runs_out = full_groups[self._domain_at(last_rounds_turns, epoch)] == rounds
        last_turn = deciding(last_rounds_turns[runs_out])
        steps = int(last_turn // self._per_batch + 1)
        return steps * epoch.batch_size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        group = epoch.batch_size // self._per_batch
        turns = places // group  # In its turn, a domain gives one group.
        domains = np.repeat(self._domain_at(turns[::group], epoch), group)
        rounds = turns // len(self._sizes)
        draws = rounds * group + places % group  # Those that the domain has had before.
        keys = derive(key("domains", epoch.seed, epoch.number), domains)
        return self._starts[domains] + cycle(draws, self._sizes[domains], keys)

    def _domain_at(self, turns: np.ndarray, epoch: Epoch) -> np.ndarray:
        """Returns whose each turn is. Every domain has one a round, so no replay is needed."""
        count = len(self._sizes)
        rounds, slots = np.divmod(turns, count)
        if self._per_batch == count:
            return slots
        # The order changes only where a round and a step end together, so that no step can
        # hold a domain twice.
        rounds_per_order = self._per_batch // math.gcd(self._per_batch, count)
        keys = derive(key("domain order", epoch.seed, epoch.number), rounds // rounds_per_order)
        return permute(slots, count, keys)
