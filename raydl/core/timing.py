import time
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def timed(counts: MutableMapping[str, Any], stage: str) -> Iterator[None]:
    """Add the block's seconds to a `Counter`, under `<stage>_seconds`."""
    started = time.perf_counter()
    try:
        yield
    finally:
        counts[f"{stage}_seconds"] += time.perf_counter() - started
