import numpy as np
from numpy.typing import DTypeLike

from raydl.core import arguments, schema
from raydl.errors import ArgumentError
from raydl.formats.tokens import TokensData, holds_tokens
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import Paths, list_files


class Tokens(BuiltInSource):
    """Consecutive windows of `.npy` or raw `.bin` files of token IDs, as int64 `input_ids`.

    No window reaches into the next file, so fewer than `length` tokens are left at the end of
    each. Raw files need a `dtype`. Local files are mapped, and remote ones are read by range.

    Example:
        sources.Tokens("tokens/*.bin", length=2048, dtype="uint16")
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        filesystem: object = None,
    ) -> None:
        length, stated = arguments.integer("length", length, 1), None
        if dtype is not None:
            name = schema.dtype_name(dtype)
            stated = np.dtype(name if str(dtype).startswith("torch.") else dtype)
            if not holds_tokens(stated):
                raise ArgumentError(f"dtype must be an integer type that fits int64, not {name}.")
        files = list_files(paths, filesystem, lambda name: name.endswith((".npy", ".bin")))
        super().__init__(TokensData(files, length, stated))
