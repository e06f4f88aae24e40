"""Looks at the data itself, so that a state is refused although names and settings are the same.

A state in the middle of an epoch holds the digest of each probe. Probing reads files and runs the
user's code, so it happens once, when such a state is first saved or loaded or when ranks compare
their loaders.
"""

import hashlib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raydl.core import schema, tree
from raydl.data.base import Data, IndexedData
from raydl.errors import RaydlError
from raydl.order.schedule import Epoch, Schedule
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.storage.sampled_bytes import digest_of_files
from raydl.storage.stores import Commit

_SECONDS_OF_RETRIES = 3
_INDICES_OF_A_SAMPLER = 64


class Probe(NamedTuple):
    """One look at the data."""

    name: str  # Its key among a state's "digests".
    difference: str  # What it means if the digest has changed.
    digest: Callable[[ReadContext], str | None]  # Returns `None` if it cannot tell.


class Decision(NamedTuple):
    """A choice between two orders, which a trial run makes unless the user has."""

    name: str  # Its key among a state's "decisions".
    source: str  # As messages show it.
    argument: str  # The source's argument that settles it.
    value: bool


class Probes:
    """What a state records about the data, besides its fingerprint."""

    def __init__(
        self, probes: Sequence[Probe], commits: Sequence[Commit], decisions: Sequence[Decision] = ()
    ) -> None:
        self._probes = probes
        self.commits = commits
        self.decisions = decisions

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digest of each probe that can tell, by its name."""
        found = {}
        with closing(ReadContext(retries=RetryPolicy(_SECONDS_OF_RETRIES))) as context:
            for probe in self._probes:
                try:
                    digest = probe.digest(context)
                except RaydlError:
                    continue  # Either only readers can reach the data, or they will report it.
                if digest is not None:
                    found[probe.name] = digest
        return found

    def differences(self, saved: Mapping[str, object]) -> list[str]:
        """Returns a phrase for each saved digest that has changed. Without any, nothing is read."""
        return [
            probe.difference
            for probe in self._probes
            if probe.name in saved
            and probe.name in self.digests
            and saved[probe.name] != self.digests[probe.name]
        ]

    def other_decisions(self, saved: Mapping[str, object]) -> list[str]:
        """Returns a message for each saved decision that is now the opposite."""
        messages = []
        for name, source, argument, value in self.decisions:
            if name in saved and saved[name] != value:
                messages.append(
                    f"The state was saved while {source} was read with {argument}={saved[name]}, "
                    f"and {argument}={value} gives another order. State {argument}={saved[name]} "
                    "to overrule the trial run that decides it."
                )
        return messages


def of_indexed(data: IndexedData, schedule: Schedule, seed: int) -> Probes:
    probes = [of_files(data, name="files", shown=repr(data))]
    if schedule.replays:  # A sampler of another library has no parameters that we could record.
        # The probe has a batch size of its own, since `rebatch=True` may change the loader's.
        epoch = Epoch(number=0, size=len(data), batch_size=_INDICES_OF_A_SAMPLER, seed=seed)
        digest = partial(_digest_of_sampler, schedule, epoch)
        probes.append(Probe("sampler", f"{schedule.name} gives other indices", digest))
    return Probes(probes, data.commits())


def of_files(data: Data, name: str, shown: str) -> Probe:
    """Returns a probe of some bytes of a source's files."""
    return Probe(name, f"{shown} has other bytes in its files", partial(_digest_of_files, data))


def digest_of_values(values: Sequence[object]) -> str:
    """Returns a digest of those parts of some samples that are the same on every machine."""
    hasher = hashlib.blake2b(digest_size=6)
    for value in values:
        by_name = sorted(tree.leaves(value), key=lambda pair: tree.dotted(pair[0]))
        for _, leaf in by_name:
            if content := _portable_bytes(leaf):
                hasher.update(len(content).to_bytes(8, "little") + content)
    return hasher.hexdigest()


def _digest_of_files(data: Data, context: ReadContext) -> str | None:
    return digest_of_files(data.listings(), context.fetcher)


def _digest_of_sampler(schedule: Schedule, epoch: Epoch, _: ReadContext) -> str:
    first_step = schedule.for_batch_size(epoch.batch_size).batches(epoch, 0, 1)
    return digest_of_values([batch.indices for batch in first_step])


def _portable_bytes(value: Any) -> bytes:
    """Leaves out floats and pixels, whose last digits may differ from one machine to another."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return _without_folders(value).encode(errors="backslashreplace")
    kind = schema.kind_of(value)
    if isinstance(kind, schema.Array) and kind.dtype.startswith(("int", "uint", "bool")):
        if schema.is_tensor(value):
            value = value.cpu()
        numbers = np.squeeze(np.asarray(value))
        may_be_pixels = numbers.ndim > 1
        return b"" if may_be_pixels else numbers.astype("<i8").tobytes()
    if isinstance(value, list):  # It holds strings, or lists that differ in length.
        return b"\0".join(map(_portable_bytes, value))
    return b""


def _without_folders(text: str) -> str:
    """Shortens a path or URL to its file's name, since data may move and a URL be signed again."""
    first_word = text.partition(" ")[0]
    if text.startswith("/") or "://" in first_word:
        without_query = text.partition("?")[0]
        return posixpath.basename(without_query)
    return text
