"""Writes and checks saved states.

A state is a position, with a fingerprint of everything that gives that position its meaning.
Later releases must load it, so its keys and their meanings never change.
"""

import json
from collections.abc import Mapping
from typing import Any

from typing_extensions import NotRequired, TypedDict

from raydl.core import fingerprint
from raydl.data.base import Data
from raydl.errors import StateMismatchError, warn
from raydl.order import commits
from raydl.order.position import Position
from raydl.order.probes import Probes
from raydl.order.slicing import Rebatched

# The version of the dict's layout. A state has the lowest that holds it: "content" and "rebatched"
# need 2, "digests", "decisions" and some cursors need 3, and "mix" and what goes with it need 4.
FORMAT_VERSION = 4
# The version of the rows and random values that a position stands for. A run keeps the one with
# which it began. In a stream of version 1, `Pack` fills its windows and treats `eos` otherwise.
ORDER_VERSION = 1
STREAM_ORDER_VERSION = 2

_LONGEST_DESCRIPTION = 200
_LONGEST_CONTENT = 120

SavedState = Mapping[str, Any]  # As a user hands it back, so nothing in it is certain.


class Fingerprint(TypedDict):
    """The settings that decide which rows a position stands for."""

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
    fingerprint: Fingerprint
    lanes: NotRequired[list[list[Any]]]  # A stream's cursors.
    rebatched: NotRequired[list[int]]  # The batch size that the epoch began with, and the shifts.
    notes: NotRequired[list[Any]]  # For each of the "lanes", see `StreamData.saved_note`.
    round: NotRequired[int]  # That of the "lanes", see `Seating`.
    mix: NotRequired[dict[str, Any]]  # The sources and weights of a mix, for `remix=True`.
    remix: NotRequired[str]  # See `Lanes`.
    history: NotRequired[dict[str, Any]]  # Each changed source's `History`.
    file_count: NotRequired[int]  # Of a stream without a mix, for `remix=True`. Others ignore it.
    digests: NotRequired[dict[str, str]]  # Of the data itself, in the middle of an epoch.
    decisions: NotRequired[dict[str, bool]]  # See `Decision`.
    commits: NotRequired[list[dict[str, str | None]]]  # See `Commit`.


def describe_run(data: Data, length: int, sampler: str, seed: int, batch_size: int) -> Fingerprint:
    run = Fingerprint(
        length=length,
        source=shortened_source(data.fingerprint()),
        sampler=fingerprint.shorten(sampler, _LONGEST_DESCRIPTION),
        seed=seed,
        global_batch_size=batch_size,
    )
    if content := data.content():
        run["content"] = fingerprint.shorten(content, _LONGEST_CONTENT)
    return run


def shortened_source(source: str) -> str:
    return fingerprint.shorten(source, _LONGEST_DESCRIPTION)


def save(
    position: Position, run: Fingerprint, rebatched: Rebatched | None, probes: Probes
) -> State:
    state: State = {
        "format_version": 2 if "content" in run else 1,
        "order_version": ORDER_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "fingerprint": run.copy(),
    }
    is_within_epoch = position.step > 0
    if is_within_epoch and rebatched and rebatched.epoch == position.epoch:
        state["format_version"] = 2
        state["rebatched"] = [rebatched.batch_size, *rebatched.shifts]
    if is_within_epoch and probes.digests:
        state["format_version"] = 3
        state["digests"] = dict(probes.digests)
    if probes.decisions:
        state["format_version"] = 3
        state["decisions"] = {decision.name: decision.value for decision in probes.decisions}
    if probes.commits:
        state["format_version"] = 4
        state["commits"] = [commit._asdict() for commit in dict.fromkeys(probes.commits)]
    return state


def position_of(state: SavedState) -> Position:
    """Refuses what is no state, or one of a later release."""
    version = _count(state, "format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise StateMismatchError(
            f"The state has format_version {version}, but this raydl reads up to {FORMAT_VERSION}. "
            "Upgrade raydl to load it."
        )
    position = Position(_count(state, "epoch"), _count(state, "step"))
    if not isinstance(state.get("fingerprint"), Mapping):
        raise _not_a_state("fingerprint")
    return position


def load(
    state: SavedState, run: Fingerprint, latest_order: int, probes: Probes, strict: bool
) -> Position:
    """Returns the position of a state that this run could have saved, and refuses any other."""
    position = position_of(state)

    # These change the fingerprint too, which would not say how to undo that.
    if in_decisions := probes.other_decisions(_optional_mapping(state, "decisions")):
        return refuse(position, " ".join(in_decisions), strict)
    if in_commits := commits.differences(state, probes.commits):
        return refuse(position, " ".join(in_commits), strict)

    in_settings = _other_settings(state, run, latest_order)
    saved_digests = _optional_mapping(state, "digests")
    in_data = []
    # Another seed or sampler changes the digests too, which would be no news.
    if "seed" not in in_settings and "sampler" not in in_settings:
        in_data = probes.differences(saved_digests)
    if not (in_settings or in_data):
        return position

    advice = ""
    if not in_settings:
        advice = 'remove "digests" from the state if every row is still in its place, '
    elif "global_batch_size" in in_settings:
        advice = "pass rebatch=True to go on with the new batch size, "
    elif "source" in in_settings and "mix" in state:
        advice = "pass remix=True to go on with other weights, sources or more files, "
    elif "source" in in_settings and "file_count" in state:
        advice = "pass remix=True if files were appended, "
    differences = "; ".join([*in_settings.values(), *in_data])
    problem = f"The state was saved by a different run: {differences}."
    return refuse(position, problem, strict, advice)


def with_current_content(state: SavedState, run: Fingerprint, data: Data) -> SavedState:
    """Returns the state with this release's words for the same content."""
    position_of(state)
    content = state["fingerprint"].get("content")
    if not isinstance(content, str) or content == run.get("content"):
        return state
    for old, new in data.former_contents().items():
        content = content.replace(old, new)
    return {**state, "fingerprint": {**state["fingerprint"], "content": content}}


def refuse(position: Position, problem: str, strict: bool, advice: str = "") -> Position:
    """Raises an error. Unless `strict`, it warns instead and returns the epoch's start."""
    if strict:
        raise StateMismatchError(
            f"{problem} Build the loader as it was, {advice}or pass strict=False to start epoch "
            f"{position.epoch} again."
        )
    warn(f"{problem} Epoch {position.epoch} starts again.")
    return Position(position.epoch, 0)


def batch_size_of(state: SavedState) -> int:
    run = state.get("fingerprint") if isinstance(state, Mapping) else None
    size = _count(run, "global_batch_size")
    if size == 0:
        raise _not_a_state("global_batch_size")
    return size


def rebatched_of(state: SavedState) -> Rebatched | None:
    saved = state.get("rebatched")
    if saved is None:
        return None
    is_list = isinstance(saved, list | tuple) and len(saved) > 1
    if not (is_list and all(type(value) is int for value in saved)):
        raise _not_a_state("rebatched")
    batch_size, *shifts = saved
    return Rebatched(state["epoch"], batch_size, tuple(shifts))


def as_json(value: object) -> Any:
    """Returns a copy that shares nothing with the value, and has lists for its tuples."""
    return json.loads(json.dumps(value))


def _other_settings(state: SavedState, run: Fingerprint, latest_order: int) -> dict[str, str]:
    """Returns a phrase for each setting that has changed, by its name."""
    saved_order = _count(state, "order_version")
    order = saved_order if 1 <= saved_order <= latest_order else latest_order
    saved = {"order_version": saved_order, **state["fingerprint"]}
    current = {"order_version": order, **run, "content": run.get("content")}
    if state["format_version"] == 1:
        del current["content"]
    return {
        name: f"{name} was {saved.get(name)} and is now {value}"
        for name, value in current.items()
        if saved.get(name) != value
    }


def _count(holder: object, name: str) -> int:
    value = holder.get(name) if isinstance(holder, Mapping) else None
    if not isinstance(value, int) or value < 0:
        raise _not_a_state(name)
    return value


def _optional_mapping(state: SavedState, name: str) -> Mapping[str, object]:
    value = state.get(name, {})
    if not isinstance(value, Mapping):
        raise _not_a_state(name)
    return value


def _not_a_state(missing: str) -> StateMismatchError:
    return StateMismatchError(
        f"This is not what a raydl state_dict() returns: it has no usable {missing!r}."
    )
