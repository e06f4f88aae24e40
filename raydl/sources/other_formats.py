"""Makes a source that fails on the files of another format name the source that reads them."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar, cast

from raydl.errors import ArgumentError, DataError, RaydlError
from raydl.storage import kinds
from raydl.storage.data_files import first_bytes
from raydl.storage.listing import survey
from raydl.storage.names import format_of_content
from raydl.storage.stores import Entry, Locator

Init = TypeVar("Init", bound=Callable[..., None])
_MOST_FILES = 10_000


def reads(*formats: str) -> Callable[[Init], Init]:
    """Marks the `__init__` of a source whose first argument is a path, or a list of them.

    The source takes the `kinds.KINDS` that name it, and any further `formats`. The path is looked
    at only after the source has failed, so this costs nothing otherwise.
    """

    def mark(init: Init) -> Init:
        @functools.wraps(init)
        def naming_other_formats(*args: Any, **kwargs: Any) -> None:
            try:
                init(*args, **kwargs)
            except (ArgumentError, DataError) as error:
                given = inspect.signature(init).bind(*args, **kwargs).arguments
                source, paths, *_ = given.values()
                if given.get("storage_options"):  # Without them, a URI may mean another server.
                    raise
                with suppress(RaydlError, OSError):  # The first error says more than a second.
                    own = {*formats, *_formats_of(source)}
                    kind = _other_kind(paths, given.get("filesystem"), own, error)
                    if kind and f"sources.{kind.source}" not in str(error):
                        error.args = (f"{error} {_advice(kind)}",)
                raise

        return cast(Init, naming_other_formats)

    return mark


def _formats_of(source: object) -> list[str]:
    names = {each.__name__ for each in type(source).__mro__}
    return [key for key, kind in kinds.KINDS.items() if names & {kind.source, kind.other_source}]


def _advice(kind: kinds.Kind) -> str:
    other = f" or sources.{kind.other_source}" if kind.other_source else ""
    return f"The path holds {kind.description}: use sources.{kind.source}{other}."


def _other_kind(
    paths: object, filesystem: object, own: Collection[str], error: Exception
) -> kinds.Kind | None:
    path = paths[0] if isinstance(paths, list | tuple) and paths else paths
    if not isinstance(path, str | os.PathLike):
        return None
    is_remote = filesystem is not None or "://" in str(path)
    if is_remote and not _is_about(
        error, str(path)
    ):  # A slip in another argument needs no request.
        return None
    store, inside = Locator(filesystem)(path)
    if marked := kinds.format_of_folder(store, inside):
        return None if marked in own else kinds.KINDS[marked]

    files = kinds.files_below(store, inside, _MOST_FILES)
    if not files:
        matched = survey(path, filesystem)
        files = [matched[number] for number in range(min(len(matched), _MOST_FILES))]
    weights = kinds.bytes_by_format(files)
    if any(format in weights for format in own):
        return None
    largest = max(files, key=lambda file: file.size or 0)
    start = first_bytes(largest.store, Entry(largest.path, largest.size, largest.modified))
    by_content = format_of_content(start)
    if by_content in own:
        return None
    format = max(weights, key=weights.__getitem__, default=by_content)
    return kinds.KINDS.get(format or "")


def _is_about(error: Exception, path: str) -> bool:
    before_wildcards = re.split(r"[*?\[{]", path)[0]
    name = before_wildcards.rstrip("/").rpartition("/")[2]
    return isinstance(error, DataError) or name in str(error)
