"""Everything that decides what a ticket's batch holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.collate.collation import Collation
from raydl.errors import ArgumentError
from raydl.randomness import derive, key
from raydl.samplers.slicing import Ticket
from raydl.sources.base import Source
from raydl.transforms.chain import Chain


@dataclass(frozen=True)
class Recipe:
    source: Source
    chain: Chain
    collation: Collation
    seed: int
    meta: tuple[str, ...]

    def check(self) -> None:
        """Refuse steps that do not fit the source's samples, before any batch is read."""
        if not (self.chain.steps or self.meta):
            return
        fields = self.source._schema()
        if fields is None:
            return
        fields = self.chain.check(fields)
        if isinstance(fields, dict) and (taken := [name for name in self.meta if name in fields]):
            raise ArgumentError(f"meta would overwrite the samples' own field {taken[0]!r}.")

    def sample_keys(self, ticket: Ticket) -> np.ndarray:
        """The root of each row's random values. Nothing about ranks or readers goes into it."""
        steps = ticket.at.step if ticket.began is None else ticket.began
        return derive(derive(key("sample", self.seed, ticket.at.epoch), steps), ticket.positions)

    def attributes(self, ticket: Ticket) -> dict[str, Any]:
        """The attributes of a `Batch`, in NumPy."""
        return {
            "indices": ticket.indices.copy(),
            "valid": ticket.valid,
            "first": ticket.first,
            "global_size": ticket.global_size,
            "epoch": ticket.at.epoch,
            "step": ticket.at.step,
            "seed": key("batch", self.seed, *ticket.at) >> 32,
        }

    def meta_columns(self, ticket: Ticket) -> dict[str, np.ndarray]:
        """The attributes that are delivered as fields too, with a value for each row."""
        attributes = self.attributes(ticket) if self.meta else {}
        return {name: np.full(len(ticket.positions), attributes[name]) for name in self.meta}
