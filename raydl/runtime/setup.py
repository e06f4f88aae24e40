from dataclasses import dataclass

from raydl.batching.collation import Stage


@dataclass(frozen=True)
class ReaderConfig:
    """How one reader works. What it produces is the pipeline's affair."""

    threads: int
    stage: Stage
    timeout: float
    gpu: str | None  # torch's name for it.
    cache_bytes: int
    use_dali: bool
