"""Records in a state which commits a run reads, so that it cannot resume on a later push.

A push that leaves the run's own files as they are, such as one of a README, does no harm.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from raydl.errors import StateMismatchError
from raydl.storage.stores import Commit


def saved_in(state: Mapping[str, Any]) -> list[Commit]:
    try:
        return [Commit(**each) for each in state.get("commits", ())]
    except TypeError:
        raise StateMismatchError(
            "This is not what a raydl state_dict() returns: it has no usable 'commits'."
        ) from None


def differences(state: Mapping[str, Any], current: Sequence[Commit]) -> list[str]:
    """Returns a message for each repository that has changed. Data may move off it, though."""
    messages = []
    for old in saved_in(state):
        now = [new for new in current if new.repository == old.repository]
        if now and not any(_has_same_files(old, new) for new in now):
            messages.append(
                f"The state was saved at commit {old.id} of {old.repository}, and the source now "
                f"reads other files, at commit {now[0].id}. For the saved commit, begin the path "
                f'with "{old.repository}@{old.id}".'
            )
    return list(dict.fromkeys(messages))


def of_unchanged_sources(
    state: Mapping[str, Any], current: Sequence[Commit]
) -> list[dict[str, Any]]:
    """Returns the saved commits that hold after a remix, which may add and remove files."""
    names = {new.names for new in current}
    return [old._asdict() for old in saved_in(state) if old.names in names]


def _has_same_files(old: Commit, new: Commit) -> bool:
    is_alike = (old.names, old.contents) == (new.names, new.contents)
    return old.id == new.id or (is_alike and old.contents is not None)
