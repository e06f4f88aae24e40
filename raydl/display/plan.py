"""A plan that pictures the classes in its first steps, so that a sampler can be checked by eye."""

import html
import itertools
import string
from typing import Any

import numpy as np

from raydl.display.colours import colour
from raydl.samplers.plan import Order, Plan

_STEPS, _POSITIONS, _INDICES, _NAMED = 8, 64, 12, 12
_SYMBOLS = string.ascii_lowercase + string.ascii_uppercase + string.digits


class PicturedPlan(Plan):
    def __init__(self, order: Order, epoch: int, drop: bool, source: Any) -> None:
        super().__init__(order, epoch, drop)
        self._source = source

    def __repr__(self) -> str:
        steps, labels = self._first_steps()
        if labels is None:
            rows = [_cut([*map(str, step)], _INDICES, " ") for step in steps]
            return "\n".join([self._title(), *(f"{n:4}  {row}" for n, row in enumerate(rows))])
        numbers, names = self._numbered(labels)
        symbol = {label: (_SYMBOLS + "?")[min(n, len(_SYMBOLS))] for label, n in numbers.items()}
        rows = [_cut([symbol[label] for label in step], _POSITIONS, "") for step in labels]
        legend = _cut([f"{symbol[label]} = {name}" for label, name in names.items()], _NAMED, ", ")
        return "\n".join([self._title(), *(f"{n:4}  {r}" for n, r in enumerate(rows)), legend])

    def _repr_html_(self) -> str:
        steps, labels = self._first_steps()
        if labels is None:
            return f"<pre>{html.escape(repr(self))}</pre>"
        numbers, names = self._numbered(labels)

        def square(label: Any, hint: str) -> str:
            style = f"color: {colour(numbers[label])}"
            return f'<span style="{style}" title="{html.escape(hint)}">&#9608;&#8202;</span>'

        rows = [
            [square(label, f"{index}: {names[label]}") for index, label in zip(*step, strict=True)]
            for step in zip(steps, labels, strict=True)
        ]
        legend = [f"{square(label, name)} {html.escape(name)}" for label, name in names.items()]
        lines = [f"{n:4}  {_cut(row, _POSITIONS, '')}" for n, row in enumerate(rows)]
        body = "\n".join([html.escape(self._title()), *lines, _cut(legend, _NAMED, "  ")])
        return f"<pre>{body}</pre>"

    def _title(self) -> str:
        steps = self._order.num_steps(self._epoch, self._drop)
        count = "endless" if steps is None else f"{steps:,}"
        return (
            f"Plan(epoch {self._epoch}, {count} steps of {self._order.batch_size:,}, "
            f"by {self._order.sampler!r})"
        )

    def _first_steps(self) -> tuple[list[list[int]], list[list[Any]] | None]:
        """Their indices and, where those are known without reading a sample, (label, name)s."""
        steps = [step[: _POSITIONS + 1] for step in itertools.islice(self, _STEPS)]
        indices = [step.tolist() for step in steps]
        if not steps:
            return indices, None
        flat = np.concatenate(steps)
        groups, labels = self._order.sampler._groups_of(flat), self._source._known_labels()
        classes = getattr(self._source, "classes", [])
        if labels is not None and (groups is None or np.array_equal(groups, labels[flat])):
            groups = labels[flat]
        else:
            classes = []  # The sampler's groups are something else than the source's classes.
        if groups is None:
            return indices, None
        named = [(v, classes[v] if v in range(len(classes)) else str(v)) for v in groups.tolist()]
        bounds = itertools.pairwise(itertools.accumulate(map(len, steps), initial=0))
        return indices, [named[start:stop] for start, stop in bounds]

    def _numbered(self, labels: list[list[Any]]) -> tuple[dict[Any, int], dict[Any, str]]:
        seen = sorted({label for step in labels for label in step})
        return {label: n for n, label in enumerate(seen)}, {label: label[1] for label in seen}


def _cut(parts: list[str], most: int, between: str) -> str:
    return between.join(parts[:most]) + (" ..." if len(parts) > most else "")
