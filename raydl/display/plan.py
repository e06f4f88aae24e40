"""A plan that pictures the classes in its first steps, so that a sampler can be checked by eye."""

import html
import itertools
import string
from typing import Any, NamedTuple

import numpy as np

from raydl.display.colours import colour
from raydl.order.plan import Plan, Sampling
from raydl.sources.base import known_labels

_STEPS, _POSITIONS, _INDICES, _NAMED = 8, 64, 12, 12
_SYMBOLS = string.ascii_lowercase + string.ascii_uppercase + string.digits
_PRE = '<pre style="line-height: 1.5; white-space: pre-wrap">'  # Or the rows of squares touch.


class _Label(NamedTuple):
    value: Any
    name: str


class PicturedPlan(Plan):
    def __init__(self, sampling: Sampling, epoch: int, drop: bool, source: Any) -> None:
        super().__init__(sampling, epoch, drop)
        self._source = source

    def __repr__(self) -> str:
        steps, labels = self._first_steps()
        if labels is None:
            return self._as_indices(steps)
        numbers = _numbered(labels)
        symbol = {label: (_SYMBOLS + "?")[min(n, len(_SYMBOLS))] for label, n in numbers.items()}
        rows = [_cut([symbol[label] for label in step], _POSITIONS, "") for step in labels]
        legend = _cut([f"{symbol[label]} = {label.name}" for label in numbers], _NAMED, ", ")
        return "\n".join([self._title(), *_counted(rows), legend])

    def _repr_html_(self) -> str:
        steps, labels = self._first_steps()
        if labels is None:
            return f"{_PRE}{html.escape(self._as_indices(steps))}</pre>"
        numbers = _numbered(labels)

        def square(label: _Label, hint: str) -> str:
            style = f"color: {colour(numbers[label])}"
            return f'<span style="{style}" title="{html.escape(hint)}">&#9608;&#8202;</span>'

        squares = [
            [square(label, f"{index}: {label.name}") for index, label in zip(*step, strict=True)]
            for step in zip(steps, labels, strict=True)
        ]
        legend = [f"{square(label, label.name)} {html.escape(label.name)}" for label in numbers]
        lines = _counted([_cut(row, _POSITIONS, "") for row in squares])
        body = "\n".join([html.escape(self._title()), *lines, _cut(legend, _NAMED, "  ")])
        return f"{_PRE}{body}</pre>"

    def _as_indices(self, steps: list[list[int]]) -> str:
        rows = [_cut([*map(str, step)], _INDICES, " ") for step in steps]
        return "\n".join([self._title(), *_counted(rows)])

    def _title(self) -> str:
        steps = self._sampling.num_steps(self._epoch, self._drop)
        count = "endless" if steps is None else f"{steps:,}"
        return (
            f"Plan(epoch {self._epoch}, {count} steps of {self._sampling.batch_size:,}, "
            f"by {self._sampling.schedule.name})"
        )

    def _first_steps(self) -> tuple[list[list[int]], list[list[_Label]] | None]:
        """Their indices and, where those are known without reading a sample, their labels."""
        steps = [step[: _POSITIONS + 1] for step in itertools.islice(self, _STEPS)]
        indices = [step.tolist() for step in steps]
        if not steps:
            return indices, None
        flat = np.concatenate(steps)
        groups_of = self._sampling.schedule.groups_of
        groups, labels = groups_of(flat) if groups_of else None, known_labels(self._source)
        classes = getattr(self._source, "classes", [])
        if labels is not None and (groups is None or np.array_equal(groups, labels[flat])):
            groups = labels[flat]
        else:
            classes = []  # The sampler's groups are something else than the source's classes.
        if groups is None:
            return indices, None
        named = [
            _Label(v, classes[v] if v in range(len(classes)) else str(v)) for v in groups.tolist()
        ]
        bounds = itertools.pairwise(itertools.accumulate(map(len, steps), initial=0))
        return indices, [named[start:stop] for start, stop in bounds]


def _numbered(labels: list[list[_Label]]) -> dict[_Label, int]:
    return {label: n for n, label in enumerate(sorted({each for step in labels for each in step}))}


def _counted(rows: list[str]) -> list[str]:
    return [f"{step:4}  {row}" for step, row in enumerate(rows)]


def _cut(parts: list[str], most: int, between: str) -> str:
    return between.join(parts[:most]) + (" ..." if len(parts) > most else "")
