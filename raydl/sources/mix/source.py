"""`Mix` checks its arguments, and leaves the mixing to `MixData`."""

from collections.abc import Mapping, Sequence

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource, common_classes
from raydl.sources.mix.data import MixData
from raydl.sources.mix.weights import WeightsArgument, stages_of


class Mix(StreamSource):
    """A stream of rows from several sources in fixed shares. Each gains `domain`, its number.

    Args:
        sources: Streams and indexed sources of any formats. An indexed one is shuffled. In a dict
            they have names, which `stats()`, errors and `remix=True` use.
        weights: Shares of rows in any unit, as a list or by name. By default they are equal.
        until: Unless all sources are endless, an epoch ends with the "shortest" or the "longest"
            of the others. Those that run out before then are shuffled and used again.
        then: Later weights, each by the number of an epoch's rows after which they apply. Under
            `Pack` those rows are documents.

    Example:
        sources.Mix({"real": real, "synthetic": synthetic}, [0.7, 0.3], then={1000: [0.9, 0.1]})
    """

    def __init__(
        self,
        sources: Sequence[object] | Mapping[str, object],
        weights: WeightsArgument | None = None,
        until: str = "shortest",
        *,
        then: Mapping[int, WeightsArgument] | None = None,
    ) -> None:
        named = _named(sources)
        stages = stages_of(weights, then, list(named))
        until = arguments.choice("until", until, ("shortest", "longest"))
        parts = {name: adapted(source) for name, source in named.items()}
        if (classes := common_classes(list(parts.values()))) is not None:
            self.classes = classes
        streams = {name: as_stream(part) for name, part in parts.items()}
        super().__init__(MixData(streams, stages, until))


def _named(sources: object) -> dict[str, object]:
    """The sources of a list are named by their numbers."""
    if not isinstance(sources, list | tuple | Mapping) or not sources:
        raise ArgumentTypeError(f"Mix takes a dict or a list of sources, not {sources!r}.")
    if not isinstance(sources, Mapping):
        return {str(number): source for number, source in enumerate(sources)}
    for name in sources:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ArgumentError(f"The name of a source must be printable text, not {name!r}.")
    return dict(sources)
