"""The saved state: a position, and a fingerprint of everything that gives it its meaning."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from raydl.core import fingerprint
from raydl.errors import StateMismatchError, warn
from raydl.formats.data import Data
from raydl.order.position import Position

FORMAT_VERSION = 2  # Of the dict's layout. Only a fingerprint with "content" needs more than 1.
ORDER_VERSION = 1  # Of the indices and random parameters that a position stands for.


class Run(TypedDict):
    length: int
    source: str
    sampler: str
    seed: int
    global_batch_size: int
    content: NotRequired[str]


class State(TypedDict):
    format_version: int
    order_version: int
    epoch: int
    step: int
    fingerprint: Run
    lanes: NotRequired[list[list[int]]]  # A stream's cursors.


def describe_run(data: Data, length: int, sampler: str, seed: int, batch_size: int) -> Run:
    run = Run(
        length=length,
        source=fingerprint.shorten(data.fingerprint(), 200),
        sampler=fingerprint.shorten(sampler, 200),
        seed=seed,
        global_batch_size=batch_size,
    )
    if content := data.content():
        run["content"] = fingerprint.shorten(content, 120)
    return run


def save(position: Position, run: Run) -> State:
    return {
        "format_version": FORMAT_VERSION if "content" in run else 1,
        "order_version": ORDER_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "fingerprint": run.copy(),
    }


def load(state: Mapping[str, Any], run: Run, strict: bool) -> Position:
    version = _count(state, "format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise StateMismatchError(
            f"The state has format_version {version}, but this raydl reads up to {FORMAT_VERSION}. "
            "Upgrade raydl to load it."
        )
    position = Position(_count(state, "epoch"), _count(state, "step"))
    if not isinstance(state.get("fingerprint"), Mapping):
        raise _not_a_state("fingerprint")
    saved = {"order_version": _count(state, "order_version"), **state["fingerprint"]}
    current = {"order_version": ORDER_VERSION, **run, "content": run.get("content")}
    if version == 1:
        del current["content"]
    differences = "; ".join(
        f"{name} was {saved.get(name)} and is now {value}"
        for name, value in current.items()
        if saved.get(name) != value
    )
    if not differences:
        return position
    problem = f"The state was saved by a different run: {differences}."
    if strict:
        raise StateMismatchError(
            f"{problem} Build the loader as it was, or pass strict=False to start epoch "
            f"{position.epoch} again."
        )
    warn(f"{problem} Epoch {position.epoch} starts again.")
    return Position(position.epoch, 0)


def _count(state: object, name: str) -> int:
    value = state.get(name) if isinstance(state, Mapping) else None
    if not isinstance(value, int) or value < 0:
        raise _not_a_state(name)
    return value


def _not_a_state(missing: str) -> StateMismatchError:
    return StateMismatchError(
        f"This is not what a raydl state_dict() returns: it has no usable {missing!r}."
    )
