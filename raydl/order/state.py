"""The saved state: a position, and a fingerprint of everything that gives it its meaning."""

import json
from collections.abc import Mapping
from typing import Any

from typing_extensions import NotRequired, TypedDict

from raydl.core import fingerprint
from raydl.data.base import Data
from raydl.errors import StateMismatchError, warn
from raydl.order.position import Position
from raydl.order.probes import Probes
from raydl.order.slicing import Rebatched

# Of the dict's layout. A state has the lowest that holds it: "content" and "rebatched" need 2, and
# "digests" need 3.
FORMAT_VERSION = 3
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
    lanes: NotRequired[list[list[Any]]]  # A stream's cursors.
    rebatched: NotRequired[list[int]]  # The batch size that the epoch began with, and the shifts.
    digests: NotRequired[dict[str, str]]  # Of the data itself, in the middle of an epoch.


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


def save(position: Position, run: Run, rebatched: Rebatched | None, probes: Probes) -> State:
    state: State = {
        "format_version": 2 if "content" in run else 1,
        "order_version": ORDER_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "fingerprint": run.copy(),
    }
    if rebatched and rebatched.epoch == position.epoch and position.step:
        state["format_version"] = 2
        state["rebatched"] = [rebatched.batch_size, *rebatched.shifts]
    if position.step and probes.digests:
        state["format_version"] = 3
        state["digests"] = dict(probes.digests)
    return state


def as_json(value: Any) -> Any:
    """A copy that shares nothing, with lists for tuples."""
    return json.loads(json.dumps(value))


def batch_size_of(state: Mapping[str, Any]) -> int:
    size = _count(
        state.get("fingerprint") if isinstance(state, Mapping) else None, "global_batch_size"
    )
    if not size:
        raise _not_a_state("global_batch_size")
    return size


def rebatched_of(state: Mapping[str, Any]) -> Rebatched | None:
    if (saved := state.get("rebatched")) is None:
        return None
    if not (isinstance(saved, list | tuple) and saved[1:] and {*map(type, saved)} == {int}):
        raise _not_a_state("rebatched")
    return Rebatched(state["epoch"], saved[0], tuple(saved[1:]))


def load(state: Mapping[str, Any], run: Run, probes: Probes, strict: bool) -> Position:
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
    in_settings = [
        f"{name} was {saved.get(name)} and is now {value}"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    digests = state.get("digests", {})
    if not isinstance(digests, Mapping):
        raise _not_a_state("digests")
    # Another seed or sampler changes the digests too, which would be no news.
    is_other_order = any(saved.get(name) != current[name] for name in ("seed", "sampler"))
    in_data = [] if is_other_order else probes.differences(digests)
    if not (in_settings or in_data):
        return position
    way_on = ""
    if not in_settings:
        way_on = 'remove "digests" from the state if every row is still in its place, '
    elif saved.get("global_batch_size") != run["global_batch_size"]:
        way_on = "pass rebatch=True to go on with the new batch size, "
    differences = "; ".join(in_settings + in_data)
    return refuse(
        position, f"The state was saved by a different run: {differences}.", strict, way_on
    )


def refuse(position: Position, problem: str, strict: bool, way_on: str = "") -> Position:
    if strict:
        raise StateMismatchError(
            f"{problem} Build the loader as it was, {way_on}or pass strict=False to start epoch "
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
