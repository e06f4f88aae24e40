"""Tells whether a Ray is running, without paying for its import where none is."""

import sys
import uuid
from functools import lru_cache
from typing import NamedTuple


class Session(NamedTuple):
    """Identifies one `ray.init()`. Handles from another session are dead."""

    job: str
    node: str


def ray_session() -> Session | None:
    """Returns the session that this process is in, or `None` without a Ray."""
    if "ray" not in sys.modules:
        return None
    import ray.util.client

    if not ray.is_initialized():
        return None
    if is_client():
        return _client_session(ray.util.client.ray.get_context().client_worker)
    context = ray.get_runtime_context()
    return Session(context.get_job_id(), context.get_node_id())


def is_client() -> bool:
    """Returns whether this process is connected over ray://, and so is on no node."""
    client = sys.modules.get("ray.util.client")
    return client is not None and client.ray.is_connected()


@lru_cache(maxsize=1)
def _client_session(connection: object) -> Session:
    """Makes a session up, since asking the server would cost a round trip for every batch."""
    return Session(job=uuid.uuid4().hex, node="client")
