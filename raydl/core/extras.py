"""Says which extra to install when an optional library is missing."""

import importlib.util

from raydl.errors import MissingExtraError


def require(module: str, user: str, *, extra: str, package: str) -> None:
    """Raises unless `module` can be imported. `user` is what needs it."""
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(
            f"{user} needs {package}, from the extra raydl[{extra}]. Run: pip install {package}"
        )
