from collections.abc import Sequence

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.order.streams.mix import MixData
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource, common_classes


class Mix(StreamSource):
    """A stream of rows from several sources in fixed shares. Each gains `domain`, its number.

    Args:
        sources: Streams and indexed sources of any formats. An indexed one is shuffled.
        weights: Shares of rows, in any unit. By default they are equal.
        until: Unless all sources are endless, an epoch ends with the "shortest" or the "longest"
            of the others. Those that run out before then are shuffled and used again.

    Example:
        sources.Mix([real, synthetic], weights=[0.7, 0.3], until="longest")
    """

    def __init__(
        self,
        sources: Sequence[object],
        weights: Sequence[float] | None = None,
        until: str = "shortest",
    ) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentTypeError(f"Mix takes a list of sources, not {sources!r}.")
        given = (
            [1] * len(sources) if weights is None else arguments.vector("weights", weights).tolist()
        )
        shares = [float(arguments.number("A weight", weight, 0, 1e300)) for weight in given]
        if len(shares) != len(sources):
            raise ArgumentError(f"There are {len(shares)} weights for {len(sources)} sources.")
        if not any(shares):
            raise ArgumentError("No weight is above 0; one must be.")
        until = arguments.choice("until", until, ("shortest", "longest"))
        parts = list(map(adapted, sources))
        if (classes := common_classes(parts)) is not None:
            self.classes = classes
        # Rounded, so that [7, 3] is the same run as [0.7, 0.3].
        shares = [float(f"{share / sum(shares):.12g}") for share in shares]
        super().__init__(MixData(list(map(as_stream, parts)), shares, until))
