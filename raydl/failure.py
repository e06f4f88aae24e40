"""A sample that went wrong travels on as a value, so that its neighbours are not disturbed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    error: Exception
