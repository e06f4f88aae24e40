"""Looks at the data itself, so that a state is refused where names and settings stayed the same.

A state in the middle of an epoch holds the digest of each probe. Probing reads files and runs the
user's code, so it happens once, when such a state is first saved or loaded or when ranks compare
their loaders.
"""

import hashlib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from raydl.core import schema, tree
from raydl.data.base import Data, IndexedData
from raydl.errors import RaydlError
from raydl.order.schedule import Epoch, Schedule
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.storage.sampled_bytes import digest_of_files
from raydl.streams.base import StreamData

_SECONDS_OF_RETRIES = 3
_INDICES_OF_A_SAMPLER = 64


class Probe(NamedTuple):
    name: str  # Its key in a state.
    difference: str  # What it means if the digest is another.
    digest: Callable[[ReadContext], str | None]  # `None` if it cannot tell.


class Probes:
    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes

    @cached_property
    def digests(self) -> dict[str, str]:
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
        return [
            probe.difference
            for probe in self._probes
            if probe.name in saved
            and probe.name in self.digests
            and saved[probe.name] != self.digests[probe.name]
        ]


def of_indexed(data: IndexedData, schedule: Schedule, seed: int) -> Probes:
    probes = [_of_files(data, "files", repr(data))]
    if schedule.replays:  # A sampler of another library has no parameters that we could record.
        # With a batch size of its own, since `rebatch=True` may change the loader's.
        epoch = Epoch(0, len(data), _INDICES_OF_A_SAMPLER, seed)
        digest = partial(_digest_of_sampler, schedule, epoch)
        probes.append(Probe("sampler", f"{schedule.name} gives other indices", digest))
    return Probes(probes)


def of_stream(data: StreamData) -> Probes:
    probes = []
    for name, source in data.named_streams():
        prefix = f"{name}." if name else ""
        shown = f"source {name}, {source!r}," if name else repr(source)
        if not any(isinstance(inner, StreamData) for inner in source.inner_sources()):
            probes.append(_of_files(source, f"{prefix}files", shown))
        difference = f"{shown} gives other rows: its files or the code that makes the rows changed"
        probes.append(Probe(f"{prefix}rows", difference, partial(_digest_of_rows, source)))
    return Probes(probes)


def _of_files(data: Data, name: str, shown: str) -> Probe:
    return Probe(name, f"{shown} has other bytes in its files", partial(_digest_of_files, data))


def _digest_of_files(data: Data, context: ReadContext) -> str | None:
    return digest_of_files(data.listings(), context.fetcher)


def _digest_of_sampler(schedule: Schedule, epoch: Epoch, _: ReadContext) -> str:
    batches = schedule.for_batch_size(epoch.batch_size).batches(epoch, 0, 1)
    return _digest_of_values([batch.indices for batch in batches])


def _digest_of_rows(source: StreamData, context: ReadContext) -> str | None:
    """Code that never gives the same rows twice would refuse every state, so it has no digest."""
    if (first := source.probed_rows(context)) is None:
        return None
    digest = _digest_of_values(first)
    return digest if digest == _digest_of_values(source.probed_rows(context) or []) else None


def _digest_of_values(values: Sequence[object]) -> str:
    state = hashlib.blake2b(digest_size=6)
    for value in values:
        leaves = sorted(tree.leaves(value), key=lambda leaf: tree.dotted(leaf[0]))
        for _, leaf in leaves:
            if content := _portable_bytes(leaf):
                state.update(len(content).to_bytes(8, "little") + content)
    return state.hexdigest()


def _portable_bytes(value: object) -> bytes:
    """Leaves out floats and pixels, whose last digits may differ from one machine to another."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        is_path = value.startswith("/") or "://" in value.partition(" ")[0]
        if is_path:  # Data may move, and a URL may be signed again.
            value = posixpath.basename(value.partition("?")[0])
        return value.encode(errors="backslashreplace")
    kind = schema.kind_of(value)
    if isinstance(kind, schema.Array) and kind.dtype.startswith(("int", "uint", "bool")):
        numbers = np.squeeze(np.asarray(value.cpu() if schema.is_tensor(value) else value))  # type: ignore[attr-defined]
        return numbers.astype("<i8").tobytes() if numbers.ndim <= 1 else b""
    if isinstance(value, list):  # Of strings, or of lists that differ in length.
        return b"\0".join(map(_portable_bytes, value))
    return b""
