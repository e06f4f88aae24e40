"""The error for an item that cannot be collated with the others."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from raydl.errors import ArgumentError

T = TypeVar("T")


class Mismatch(ArgumentError):
    """One item of a batch does not fit the others. `problem` goes on from "Item 7"."""

    def __init__(self, item: int, problem: str) -> None:
        super().__init__(f"Item {item} {problem}")
        self.item = item
        self.problem = problem

    def __reduce__(self) -> tuple[object, ...]:
        return Mismatch, (self.item, self.problem)


def require_alike(values: Sequence[T], aspect: Callable[[T], object], what: str, fix: str) -> None:
    """Raises for the first value whose `aspect`, which is called `what`, is not the first one's."""
    expected = aspect(values[0])
    for item, value in enumerate(values):
        found = aspect(value)
        if found != expected:
            raise Mismatch(item, f"has {what} {found}, but the first has {expected}. {fix}")
