"""`Pack` checks its arguments, and leaves the packing to `PackData`."""

from collections.abc import Sequence

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource
from raydl.sources.pack.data import PackData, Settings
from raydl.sources.pack.fields import OWN_FIELDS
from raydl.sources.pack.narrowing import TOO_LONG, Cost

_LONGEST = 1 << 24


class Pack(StreamSource):
    """A stream of rows of `length` tokens, made of the documents of another source.

    A row has `input_ids`, `position_ids` (from 0 in each document, or piece of one), `segment_ids`
    (from 1 in each row; 0 is padding) and `labels`. Those are the documents' own labels, or else
    their tokens, with -100 at padding, at each first token and wherever a loss mask has a 0. Any
    other list with a number for each token is packed too, except for `attention_mask`.

    Args:
        field: The one that holds a document's token IDs.
        eos: A token to put after each document that does not end with it.
        split: Whether to cut documents at the ends of rows. Otherwise they are fitted whole. By
            default they are cut, unless there is `keep` or `cost`.
        pad: The token that fills up a row.
        keep: Other fields to keep. Each becomes a list with a value for each of a row's documents.
        too_long: What becomes of a document that is longer than a row: "split", "truncate", "drop"
            or "error". By default it is split. Where documents are fitted whole, it is an error by
            default if it has labels, kept fields or a cost.
        cost: A function of a document, which says how many of a row's tokens it takes.

    Example:
        sources.Pack(sources.Table({"input_ids": [[5, 6], [7, 8, 9]]}), length=4, eos=0)
    """

    def __init__(
        self,
        source: object,
        length: int,
        field: str = "input_ids",
        eos: int | None = None,
        split: bool | None = None,
        pad: int = 0,
        *,
        keep: str | Sequence[str] = (),
        too_long: str | None = None,
        cost: Cost | None = None,
    ) -> None:
        if arguments.integer("length", length, 1) > _LONGEST:
            raise ArgumentError(f"length can be at most {_LONGEST:,}, but is {length:,}.")
        if not isinstance(field, str):
            raise ArgumentTypeError(f"field must be a name, not {field!r}.")
        eos = arguments.optional_integer("eos", eos, None)
        pad = arguments.integer("pad", pad, None)
        if not all(-(1 << 63) <= token < 1 << 63 for token in (eos or 0, pad)):
            raise ArgumentError("eos and pad must fit int64.")
        kept = tuple(dict.fromkeys(arguments.names("keep", keep)))
        if taken := [name for name in kept if name in OWN_FIELDS]:
            raise ArgumentError(f"keep cannot name {taken[0]!r}, which Pack makes itself.")

        needs_whole_documents = bool(kept) or cost is not None
        split = not needs_whole_documents if split is None else arguments.flag("split", split)
        if too_long is not None:
            too_long = arguments.choice("too_long", too_long, TOO_LONG)
        elif split:
            too_long = "split"
        elif needs_whole_documents:
            too_long = "error"
        if cost is not None:
            _check_cost(cost, split, too_long)
        settings = Settings(
            length=int(length),
            field=field,
            eos=eos,
            split=split,
            pad=pad,
            keep=kept,
            too_long=too_long,
            cost=cost,
        )
        super().__init__(PackData(as_stream(adapted(source)), settings))


def _check_cost(cost: object, split: bool, too_long: str | None) -> None:
    if not callable(cost):
        raise ArgumentTypeError(f"cost must be a function of a document, not {cost!r}.")
    if split or too_long in ("split", "truncate"):
        raise ArgumentError(
            "A part of a document has no known cost, so cost= needs split=False, and "
            'too_long="drop" or "error".'
        )
