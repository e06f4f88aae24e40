"""What raydl asks of the Ray cluster: a connection, this node's size, and a place for actors."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydl.core import waiting
from raydl.readers import Readers, is_spread, reserved
from raydl.runtime import cores

Actor = Any  # A handle, whose methods Ray makes at run time.
ActorOptions = dict[str, object]
Resources = dict[str, float]

_INTERNAL_RESOURCES = ("node:", "object_store", "bundle_", "memory")


def connect() -> None:
    """Starts a local Ray, unless this process is connected to one."""
    if not ray.is_initialized():
        ray.init()


def resources_here() -> Resources:
    """Returns all that this node offers, whether it is free or not."""
    here = ray.get_runtime_context().get_node_id()
    for node in ray.nodes():
        if node["NodeID"] == here:
            return node["Resources"]
    return {}


def cores_here(shards: int) -> int:
    """Returns the cores of one of this node's shards. Ray may have been told to take fewer."""
    own = cores.share_here(shards)
    offered = int(resources_here().get("CPU", 0))
    if not offered:
        return own
    return min(own, max(offered // shards, 1))


def on_this_node() -> ActorOptions:
    """Returns options that reserve nothing, and so can neither starve Ray Train nor wait for it."""
    here = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


def reader_options(readers: Readers) -> ActorOptions:
    if not is_spread(readers):
        return on_this_node()
    custom = reserved(readers)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
        "scheduling_strategy": "SPREAD",
    }


def room_for(each: Resources) -> int:
    """Returns how many actors that each reserve this much could start now."""
    free = ray.available_resources()
    counts = [free.get(name, 0) / amount for name, amount in each.items() if amount]
    return int(min(counts, default=1))


def free_resources() -> Resources:
    """Returns the cluster's free resources, without those that Ray keeps for its own purposes."""
    return {
        name: amount
        for name, amount in ray.available_resources().items()
        if not name.startswith(_INTERNAL_RESOURCES) and "_group_" not in name
    }


def get(
    ref: ray.ObjectRef,
    timeout: float,
    explain: Callable[[], str],
    meanwhile: Callable[[], None] = lambda: None,
) -> Any:
    """Waits for the value of a Ray object. `meanwhile` is called after each second of waiting."""
    values = []

    def has_come(seconds: float) -> bool:
        try:
            values.append(value_of(ref, timeout=min(seconds, 1)))
        except ray.exceptions.GetTimeoutError:
            meanwhile()
            return False
        return True

    waiting.until(has_come, timeout, explain)
    return values[0]


def value_of(ref: ray.ObjectRef, timeout: float | None = None) -> Any:
    """Calls `ray.get`, and raises its errors without Ray's frames.

    Those frames and the error refer to each other. That cycle would keep our callers, and so their
    actors, alive until the garbage collector happens to run.
    """
    try:
        return ray.get(ref, timeout=timeout)
    except ray.exceptions.RayError as error:
        raise error.with_traceback(None) from None
