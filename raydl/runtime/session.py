"""Whether a Ray is running, without paying for its import where none is."""

import sys
import uuid
from functools import lru_cache

Session = tuple[str, str]  # The job and the node.


def ray_session() -> Session | None:
    """Changes with every `ray.init()`. Handles from another session are dead."""
    if "ray" not in sys.modules:
        return None
    import ray.util.client

    if not ray.is_initialized():
        return None
    if is_client():
        return _client_session(ray.util.client.ray.get_context().client_worker)
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def is_client() -> bool:
    """Returns whether this process is connected over ray://, and so is on no node."""
    client = sys.modules.get("ray.util.client")
    return client is not None and client.ray.is_connected()


@lru_cache(maxsize=1)
def _client_session(connection: object) -> Session:
    """Asking the server for its job would cost a round trip for every batch."""
    return uuid.uuid4().hex, "client"
