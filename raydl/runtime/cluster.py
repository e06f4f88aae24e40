"""What raydl asks of the Ray cluster: a connection, this node's size, and a place for actors."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydl.core import waiting
from raydl.readers import Readers, is_spread, reserved
from raydl.runtime import cores

Actor = Any  # A handle, whose methods Ray makes at run time.


def connect() -> None:
    if not ray.is_initialized():
        ray.init()


def resources_here() -> dict[str, float]:
    here = ray.get_runtime_context().get_node_id()
    return next((node["Resources"] for node in ray.nodes() if node["NodeID"] == here), {})


def cores_here(shards: int) -> int:
    """Returns the cores of one of this node's shards. Ray may have been told to take fewer."""
    own = cores.share_here(shards)
    offered = int(resources_here().get("CPU", 0))
    return min(own, max(offered // shards, 1)) if offered else own


def on_this_node() -> dict[str, Any]:
    """Actor options that reserve nothing, and so can neither starve Ray Train nor wait for it."""
    here = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


def reader_options(readers: Readers) -> dict[str, Any]:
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


def room_for(each: dict[str, float]) -> int:
    """How many actors that each reserve this much could start now."""
    free = ray.available_resources()
    return int(min((free.get(name, 0) / n for name, n in each.items() if n), default=1))


def free_resources() -> dict[str, float]:
    internal = ("node:", "object_store", "bundle_", "memory")
    free = ray.available_resources().items()
    return {name: n for name, n in free if not name.startswith(internal) and "_group_" not in name}


def get(
    ref: ray.ObjectRef,
    timeout: float,
    explain: Callable[[], str],
    meanwhile: Callable[[], None] = lambda: None,
) -> Any:
    """The value of a Ray object. `meanwhile` is called after each second of waiting."""
    values = []

    def has_come(seconds: float) -> bool:
        try:
            values.append(ray.get(ref, timeout=min(seconds, 1)))
        except ray.exceptions.GetTimeoutError:
            meanwhile()
            return False
        except ray.exceptions.RayError as error:
            # Ray's frames and its error refer to each other. That cycle would keep our callers,
            # and so their actors, alive until the garbage collector happens to run.
            raise error.with_traceback(None) from None
        return True

    waiting.until(has_come, timeout, explain)
    return values[0]
