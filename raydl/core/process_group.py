"""What raydl asks of `torch.distributed`, without paying for its import where nobody uses it."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import Store


class Member(NamedTuple):
    rank: int
    world_size: int


def member() -> Member | None:
    """Returns this process's place in the default process group, if there is one."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    return Member(dist.get_rank(), dist.get_world_size())


def store_for(ranks: int) -> Store | None:
    """Returns raydl's part of the job's store, if the job has at least so many processes."""
    own = member()
    if own is None or not 1 < ranks <= own.world_size:
        return None
    dist: Any = sys.modules["torch.distributed"]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    # Older torch has no public way to it.
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    return dist.PrefixStore(f"raydl/{attempt}", store)
