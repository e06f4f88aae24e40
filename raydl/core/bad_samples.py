"""What becomes of a bad sample: an error, or a note and a count against the ceiling."""

from dataclasses import dataclass

from raydl.core.failure import NeedsArgument
from raydl.core.notebook import one_line
from raydl.errors import ArgumentError, SampleError, TooManyBadSamples

_FEWEST_JUDGED = 100
_MEMORY = 10_000  # Samples, so that a good first week cannot excuse a bad day.


@dataclass(frozen=True)
class BadSample:
    index: int
    file: str | None
    cause: str

    @classmethod
    def of(cls, error: SampleError) -> "BadSample":
        return cls(error.index, error.file, error.cause)

    def __str__(self) -> str:
        where = f" ({self.file})" if self.file else ""
        return one_line(f"sample {self.index}{where}: {self.cause}")


class ErrorBudget:
    def __init__(self, max_error_rate: float | None) -> None:
        """`None` tolerates nothing."""
        self._ceiling = max_error_rate
        self._notes: list[BadSample] = []
        self._seen = self._bad = 0.0
        self._latest = ""

    def note(self, error: SampleError) -> None:
        if isinstance(error.__cause__, NeedsArgument):
            where = f" ({error.file})" if error.file else ""
            raise ArgumentError(f"Sample {error.index}{where} {error.cause}.")
        if self._ceiling is None:
            raise error
        self._notes.append(BadSample.of(error))
        self._bad += 1
        self._latest = str(error)

    def judge(self, samples: int) -> None:
        """Count samples that were looked at, the bad ones included."""
        self._seen += samples
        if self._ceiling is not None and self._seen >= _FEWEST_JUDGED:
            rate = min(self._bad / self._seen, 1)
            if rate > self._ceiling:
                self._seen = self._bad = 0
                raise TooManyBadSamples(
                    f"{rate:.0%} of recent samples are bad, more than max_error_rate="
                    f"{self._ceiling:g} allows. The latest: {self._latest}"
                )
        if self._seen > _MEMORY:
            self._seen, self._bad = _MEMORY / 2, self._bad * _MEMORY / 2 / self._seen

    def scanned(self, samples: int, bad: list[SampleError]) -> None:
        for error in bad:
            self.note(error)
        self.judge(samples)

    def take_notes(self) -> list[BadSample]:
        notes, self._notes = self._notes, []
        return notes
