from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.order.streams.pack import PackData
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource

_LONGEST = 1 << 24


class Pack(StreamSource):
    """A stream of rows of `length` tokens, made of the documents of another source.

    A row has `input_ids`, `position_ids` (from 0 in each document, or piece of one) and
    `segment_ids` (from 1 in each row; 0 is padding). Other fields are dropped.

    Args:
        field: The one that holds a document's token IDs.
        eos: A token to put after each document.
        split: Whether to cut documents at the ends of rows. Otherwise only those longer than a
            row are cut, and the rest are fitted whole.
        pad: The token that fills up a row.

    Example:
        sources.Pack(sources.Table({"input_ids": [[5, 6], [7, 8, 9]]}), length=4, eos=0)
    """

    def __init__(
        self,
        source: object,
        length: int,
        field: str = "input_ids",
        eos: int | None = None,
        split: bool = True,
        pad: int = 0,
    ) -> None:
        if arguments.integer("length", length, 1) > _LONGEST:
            raise ArgumentError(f"length can be at most {_LONGEST:,}, but is {length:,}.")
        if not isinstance(field, str):
            raise ArgumentTypeError(f"field must be a name, not {field!r}.")
        eos, pad = arguments.optional_integer("eos", eos, None), arguments.integer("pad", pad, None)
        if not all(-(1 << 63) <= token < 1 << 63 for token in (eos or 0, pad)):
            raise ArgumentError("eos and pad must fit int64.")
        split = arguments.flag("split", split)
        super().__init__(PackData(as_stream(adapted(source)), int(length), field, eos, split, pad))
