from collections.abc import Callable

from raydl.core import arguments
from raydl.data.user_data import FunctionData
from raydl.errors import ArgumentTypeError
from raydl.sources.base import BuiltInSource


class Function(BuiltInSource):
    """Sample `i` is `get(i)`, which runs with `random`, NumPy and torch seeded for that sample.

    A `schema` checks and casts every sample. It is shaped like one, and holds `int`, `float`,
    `str`, `bytes`, `object`, dtypes and `Array`s. A list of one item stands for any number.

    Example:
        sources.Function(get, 1000, schema={"cams": [{"image": bytes}], "ids": [int]})
    """

    def __init__(self, get: Callable[[int], object], length: int, schema: object = None) -> None:
        if not callable(get):
            raise ArgumentTypeError(f"get must be a function of an index, not {get!r}.")
        super().__init__(FunctionData(get, arguments.integer("length", length), schema))
