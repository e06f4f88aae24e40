"""Keeps one actor ready that has made a reader's imports, which are most of a reader's start.

It becomes the next local reader of this process: a dead one's successor, or another loader's first.
"""

from __future__ import annotations

import importlib
import weakref
from typing import Any

import ray

from raydl.runtime import cluster
from raydl.runtime.cluster import Actor
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.session import Session, ray_session
from raydl.runtime.spec import ReaderConfig

_MODULES = ("raydl.collate", "raydl.samplers", "raydl.sources", "raydl.transforms")


class SpareReader(ReaderShell):
    """A reader that gets its pipeline later."""

    def __init__(self, needs_torch: bool) -> None:
        for name in (*_MODULES, "torch") if needs_torch else _MODULES:
            importlib.import_module(name)

    def begin(self, pipeline: Pipeline, config: ReaderConfig) -> None:
        super().__init__(pipeline, config)


SpareActor: Any = ray.remote(SpareReader)


class Spare:
    """The place for the spare actor, which ends once no pool holds this."""

    actor: Actor | None = None


spares: weakref.WeakValueDictionary[Session | None, Spare] = weakref.WeakValueDictionary()


def keep_one(needs_torch: bool) -> Spare:
    """Starts a spare unless there is one. It lives for as long as the result is held."""
    spare = spares.setdefault(ray_session(), Spare())
    if spare.actor is None:
        spare.actor = SpareActor.options(**cluster.on_this_node()).remote(needs_torch)
    return spare


def take() -> Actor | None:
    spare = spares.get(ray_session())
    # In one step, since loaders in two threads must not get the same actor.
    return vars(spare).pop("actor", None) if spare else None
