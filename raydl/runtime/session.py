"""Whether a Ray is running, without paying for its import where none is."""

import sys

Session = tuple[str, str]  # The job and the node.


def ray_session() -> Session | None:
    """Changes with every `ray.init()`. Handles from another session are dead."""
    if "ray" not in sys.modules:
        return None
    import ray.util.client

    if not ray.is_initialized() or ray.util.client.ray.is_connected():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()
