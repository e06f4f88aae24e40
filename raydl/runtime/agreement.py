"""Checks that ranks which each hold a loader hold the same one.

Each takes its slice of what it believes to be the global batch. If their beliefs differ, as with
`seed=seed + rank` or a dataset that shards itself, rows are lost and nothing else would show it.
"""

import itertools
import json
from typing import Any

from raydl.core import process_group
from raydl.errors import ArgumentError
from raydl.order import state
from raydl.runtime.spec import ShardSpec

_shard_numbers = itertools.count()


class Agreement:
    """One shard's check. It is made with the shard, since ranks make theirs in the same order.

    They may read them in another order, as when only rank 0 looks at a validation batch.
    """

    def __init__(self, spec: ShardSpec) -> None:
        self._question = _question_for(spec)

    def require(self, spec: ShardSpec) -> None:
        """Compares, once, this rank's loader with that of the first rank to get here."""
        question = self._question
        self._question = None
        # The subgroups of a job, such as its pipeline stages, may have different loaders.
        if question is None or not is_whole_job(spec):
            return
        order = spec.order
        run = order.describe_run(order.batch_size)
        rank, first = first_answer(spec, question, {"run": run, "digests": order.probes.digests})
        differences = [
            f"{name} is {first['run'].get(name)} there and {value} here"
            for name, value in state.as_json(run).items()
            if first["run"].get(name) != value
        ]
        differences = differences or order.probes.differences(first["digests"])
        if differences:
            raise ArgumentError(
                f"Rank {rank} has another loader than this rank, {spec.rank.number}: "
                f"{'; '.join(differences)}. Give every rank the same seed and the whole dataset, "
                "which must not shard itself by rank. raydl divides the rows."
            )


def is_whole_job(spec: ShardSpec) -> bool:
    """Returns whether torch's process group is made of just this shard's ranks."""
    return process_group.member() == (spec.rank.number, spec.rank.world_size)


def _question_for(spec: ShardSpec) -> str | None:
    """Returns a name for the loader that all ranks share, or `None` if they cannot differ."""
    if spec.rank.world_size == 1:
        return None
    was_split_in_one_process = spec.may_start_ray
    if not was_split_in_one_process:
        return f"loader {next(_shard_numbers)}"
    if spec.order.has_indices:
        return None
    # A stream's dataset may still look at its rank once it is read.
    return f"split {spec.coordinator or spec.name}"


def first_answer(spec: ShardSpec, question: str, own: Any) -> tuple[int, Any]:
    """Returns the first rank of the job to have answered, and its answer. Nobody waits."""
    store = process_group.store_for(spec.rank.world_size)
    if store is None:
        return spec.rank.number, own
    key = f"answer/{question}"
    try:
        rank, answer = json.loads(store.compare_set(key, "", json.dumps([spec.rank.number, own])))
    except RuntimeError:  # The store has ended with the rank that held it.
        return spec.rank.number, own
    return rank, answer
