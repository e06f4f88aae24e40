import numpy as np
from numpy.typing import DTypeLike

from raydl.core import arguments, schema
from raydl.errors import ArgumentError
from raydl.formats.token_layout import holds_tokens
from raydl.formats.tokens import TokensData
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import File, Paths, list_files
from raydl.storage.splits import SplitArgument


class Tokens(BuiltInSource):
    """Consecutive windows of `.npy` or raw `.bin` files of token IDs, as int64 `input_ids`.

    No window reaches into the next file, so fewer than `length` tokens are left at the end of
    each. It is an error if that loses most of the files or over a quarter of the tokens; `Pack`
    joins short files. Local files are mapped, and remote ones are read by range.

    Args:
        dtype: Of raw files. A `.npy` header, an llm.c header or a Megatron `.idx` file states it.
        split: A name such as "train", a list of names, or "all". Needed if there are several.

    Example:
        sources.Tokens("tokens/*.bin", length=2048, dtype="uint16")
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> None:
        length, stated = arguments.integer("length", length, 1), None
        if dtype is not None:
            name = schema.dtype_name(dtype)
            stated = np.dtype(name if str(dtype).startswith("torch.") else dtype)
            if not holds_tokens(stated):
                raise ArgumentError(f"dtype must be an integer type that fits int64, not {name}.")
        files = list_files(paths, filesystem, _is_token_file, split)
        super().__init__(TokensData(files, length, stated))


def _is_token_file(file: File) -> bool:
    return file.path.endswith((".npy", ".bin"))
