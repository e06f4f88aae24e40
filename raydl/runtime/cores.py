"""Works out a rank's share of its node's cores.

The cores that a process may run on are its own if the launcher has bound each rank to some, and
are shared with the node's other ranks if not. So a share is the smaller of those cores and of an
equal part of all that the job has on the node.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from raydl.runtime import cgroups

# The variables that hold the number of processes on this node, and in the whole job.
_MPI_SIZES = (
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH and Intel MPI.
)


class Limits(NamedTuple):
    own: int  # The cores that this process may run on.
    parent: int  # Those of the process that started it.
    node: int  # Those of the machine, or of the container.
    quota: float = math.inf  # In CPUs, for all ranks together.


def limits_here() -> Limits:
    return Limits(
        own=_affinity(0),
        parent=_affinity(os.getppid()),
        node=_affinity(1),
        quota=cgroups.cpu_quota(),
    )


def share_here(ranks: int = 1) -> int:
    """Returns this process's whole cores, as one of that many ranks on the node."""
    return max(int(share(limits_here(), os.environ, ranks)), 1)


def share(limits: Limits, environment: Mapping[str, str], ranks: int) -> float:
    """Returns the cores of one of the `ranks` on a node."""
    job = max(_cores_of_job(limits, environment, ranks), limits.own)
    return min(limits.own, job / ranks, limits.quota / ranks)


def ranks_on_node(environment: Mapping[str, str], world_size: int) -> int:
    """Returns the launcher's number. Where none says, all ranks are taken to be here."""
    for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"):  # Of torchrun, and of DeepSpeed.
        if count := _number(environment, name):
            return count
    # With fewer processes than ranks, each of them has started several ranks by itself.
    for local, total in _MPI_SIZES:
        if (count := _number(environment, local)) and _number(environment, total) >= world_size:
            return count
    if _number(environment, "SLURM_STEP_NUM_TASKS") >= world_size:
        return _slurm_tasks(environment) or world_size
    return world_size


def _cores_of_job(limits: Limits, environment: Mapping[str, str], ranks: int) -> int:
    """Returns the cores that the node's ranks have together, or 0 if the launcher does not say.

    Only the launcher that has started just these ranks can have divided cores among them.
    """
    allotted = _number(environment, "SLURM_CPUS_ON_NODE")
    if ranks == _slurm_tasks(environment):
        return allotted
    if any(ranks == _number(environment, local) for local, _ in _MPI_SIZES):
        return allotted or limits.node
    if ranks == _number(environment, "LOCAL_WORLD_SIZE"):
        return limits.parent
    return limits.own


def _slurm_tasks(environment: Mapping[str, str]) -> int:
    """Returns srun's tasks on this node, or 0. "8(x3),4" is three nodes with 8 and one with 4."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number(environment, "SLURM_NODEID")
    for tasks, nodes in listed:
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return 0


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    return int(text) if text.isdecimal() else 0


def _affinity(pid: int) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    except OSError:  # The process has ended, or is hidden.
        return len(os.sched_getaffinity(0))
