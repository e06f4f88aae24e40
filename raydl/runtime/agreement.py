"""Checks that ranks which each hold a loader hold the same one.

Each takes its slice of what it believes to be the global batch. If their beliefs differ, as with
`seed=seed + rank` or a dataset that shards itself, rows are lost and nothing else would show it.
"""

import itertools
import json
import os
from typing import Any

from raydl.errors import ArgumentError
from raydl.order import state
from raydl.runtime.spec import ShardSpec
from raydl.streams.sync.peers import group_store

_numbers = itertools.count()  # Ranks begin to read their shards in the same order.


def require_the_same_loader(spec: ShardSpec) -> None:
    """Compares this rank's with that of the first rank to get here, so nobody waits."""
    is_one_loader = spec.may_start_ray  # It was split in one process.
    if spec.rank.world_size == 1 or (is_one_loader and spec.order.has_indices):
        return
    if group_store(spec.rank) is None:
        return
    order = spec.order
    run = order.describe_run(order.batch_size)
    own = {"run": run, "digests": order.probes.digests}
    rank, first = first_answer(spec, f"loader {next(_numbers)}", own)
    differences = [
        f"{name} is {first['run'].get(name)} there and {value} here"
        for name, value in state.as_json(run).items()
        if first["run"].get(name) != value
    ]
    differences = differences or order.probes.differences(first["digests"])
    if differences:
        raise ArgumentError(
            f"Rank {rank} has another loader than this rank, {spec.rank.number}: "
            f"{'; '.join(differences)}. Give every rank the same seed and the whole dataset, which "
            "must not shard itself by rank. raydl divides the rows."
        )


def first_answer(spec: ShardSpec, question: str, own: Any) -> tuple[int, Any]:
    """Returns the first rank of the job to have answered, and its answer. Nobody waits."""
    store = group_store(spec.rank) if spec.rank.world_size > 1 else None
    if store is None:
        return spec.rank.number, own
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    key = f"raydl/answer/{attempt}/{question}"
    try:
        rank, answer = json.loads(store.compare_set(key, "", json.dumps([spec.rank.number, own])))
    except RuntimeError:  # The store has ended with the rank that held it.
        return spec.rank.number, own
    return rank, answer
