"""Where a Lance or Delta table lies. Their libraries take a URI, and do their own reading."""

import os

from raydl.errors import ArgumentTypeError, PathError
from raydl.storage.stores import Locator


def absolute_uri(uri: object) -> str:
    """Returns a remote URI as it is, and a local one as a path that every reader can use."""
    if not isinstance(uri, str | os.PathLike):
        raise ArgumentTypeError(f"uri must be the path or URI of one table, not {uri!r}.")
    text = os.fspath(uri)
    if "://" in text and not text.startswith("file://"):
        return str(text.rstrip("/"))
    _, path = Locator()(text)
    if not os.path.exists(path):
        raise PathError(f"{path} does not exist.")
    return path
