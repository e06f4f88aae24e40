"""Says what a saved state records about a stream's data, for each stream within it."""

from functools import partial

from raydl.order.probes import Decision, Probe, Probes, digest_of_values, of_files
from raydl.storage.context import ReadContext
from raydl.streams.base import StreamData


def of_stream(data: StreamData) -> Probes:
    probes = []
    decisions = []
    for name, stream in data.named_streams():
        prefix = f"{name}." if name else ""
        shown = f"source {name}, {stream!r}," if name else repr(stream)
        if not stream.inner_streams():
            probes.append(of_files(stream, f"{prefix}files", shown))
        difference = f"{shown} gives other rows: its files or the code that makes the rows changed"
        probes.append(Probe(f"{prefix}rows", difference, partial(_digest_of_rows, stream)))
        for argument, value in stream.decisions().items():
            decisions.append(Decision(prefix + argument, shown, argument, value))
    return Probes(probes, data.commits(), decisions)


def _digest_of_rows(stream: StreamData, context: ReadContext) -> str | None:
    """Code that never gives the same rows twice would refuse every state, so it has no digest."""
    rows = stream.probed_rows(context)
    if rows is None:
        return None
    digest = digest_of_values(rows)
    again = digest_of_values(stream.probed_rows(context) or [])
    return digest if digest == again else None
