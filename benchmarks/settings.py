"""What every part of a run is given."""

from dataclasses import dataclass
from pathlib import Path

from raydl import sources


@dataclass(frozen=True)
class Settings:
    photos: sources.ImageFolder
    scratch: Path  # The part's own folder.
    rounds: int
    seconds: float  # The shortest timed interval.
    kills: int
    quick: bool

    @property
    def few_rounds(self) -> int:
        """For the slow parts."""
        return min(self.rounds, 3)
