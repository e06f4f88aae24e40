from dataclasses import dataclass

from raydl.collate.collation import Stage


@dataclass(frozen=True)
class Setup:
    """How one reader works. What it produces is the recipe's affair."""

    threads: int
    stage: Stage
    timeout: float
    gpu: str | None  # torch's name for it.
    cache_bytes: int
    use_dali: bool
