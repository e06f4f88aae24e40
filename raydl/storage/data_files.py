"""Which of a folder's files are data. Every source follows this one rule."""

import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raydl.core import arguments
from raydl.errors import PathError, warn
from raydl.storage.names import format_of
from raydl.storage.stores import Entry

_SYSTEM = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz|z|zlib|snappy|lz4|br)"
_BACKUP = re.compile(rf"(?i)(~|\.(bak\d*|backup|old|orig|swp|te?mp\d*))({_COMPRESSED})?$")
_UNFINISHED = re.compile(r"(?i)\.(part|partial|crdownload|download|incomplete)$")
_COMPANION = re.compile(
    r"(?i)\.(md|rst|ya?ml|crc|idx|index|lock|md5|sha\d+(sum)?)$|^(thumbs\.db|desktop\.ini)$"
)
_DOCUMENT = re.compile(r"(?i)(readme|licen[sc]e)(?P<more>[^.]*)(\.(txt|html|pdf))?")
_METADATA = re.compile(r"(?i)info|meta|schema|config|manifest|index|stat|feature|vocab|token")
_SPLIT = re.compile(r"(?i)(?:^|/)(train|test|val|valid|validation|dev|eval)(?=[-_./])")


class Skipped(NamedTuple):
    path: str
    reason: str
    may_be_data: bool = False


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM


def is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS. A partition may begin with an underscore, though."""
    return is_hidden(name) or (name.startswith("_") and not {"=", "."} & set(name))


def choose(
    files: Sequence[Entry], is_wanted: Callable[[str], bool] | None
) -> tuple[list[Entry], list[Skipped]]:
    """From a folder come the files of the wanted format, or else all that may be data.

    Without `is_wanted` they were matched by a pattern, which has said what is wanted.
    """
    paths = {file.path for file in files}
    reasons = {file.path: _why_no_data(file.path, paths) for file in files}
    likely = [file for file in files if reasons[file.path] is None]
    if is_wanted is None:
        chosen = likely or list(files)
    else:
        wanted = [file for file in likely if is_wanted(posixpath.basename(file.path))] or likely
        chosen = [file for file in wanted if not _seldom_data(file.path)] or wanted

    taken, formats = {file.path for file in chosen}, {format_of(file.path) for file in chosen}
    skipped = []
    for file in files:
        name, format = posixpath.basename(file.path), format_of(file.path)
        # It may have led to a folder, whose name seldom has a dot.
        if file.is_dangling and (file.path in taken or not (reasons[file.path] or "." in name)):
            raise dangling(file.path)
        if file.path not in taken:
            is_alike = (format in formats or "." not in name) and not _METADATA.search(name)
            why = reasons[file.path] or Skipped(file.path, "another kind of file", True)
            skipped.append(why._replace(may_be_data=why.may_be_data and is_alike))
    return chosen, skipped


def dangling(path: str) -> PathError:
    return PathError(f"{path} is a link to something that does not exist. Mend it or remove it.")


def warn_of_doubts(place: str, chosen: Sequence[str], skipped: Sequence[Skipped]) -> None:
    """`chosen` are relative to `place`."""
    if doubtful := [each.path for each in skipped if each.may_be_data]:
        warn(
            f"These files may be data, but are left out: {arguments.listed(doubtful, 5)}. To read "
            "them, list the files yourself."
        )
    known = set(chosen)
    if twice := [
        p for p in chosen if (plain := re.sub(f"{_COMPRESSED}$", "", p)) != p and plain in known
    ]:
        warn(f"{place} has {twice[0]!r} both plain and compressed, and both are read.")
    splits = {match[1].lower() for path in chosen if (match := _SPLIT.search(path))}
    if "train" in splits and len(splits) > 1:
        warn(
            f"{place} holds the splits {arguments.listed(sorted(splits))}, which are read as one. "
            'To keep them apart, give a pattern such as "data/train-*".'
        )


def _why_no_data(path: str, neighbours: set[str]) -> Skipped | None:
    name = posixpath.basename(path)
    original, suffix = posixpath.splitext(path)
    if _BACKUP.search(name):
        return Skipped(path, "a backup or temporary file")
    if _UNFINISHED.search(name):
        return Skipped(path, "an unfinished download", original not in neighbours)
    is_more_data = re.fullmatch(rf"(?i){_COMPRESSED}|.*\d", suffix)  # As rotated logs are.
    if _COMPANION.search(name) or (
        original in neighbours and format_of(original) and not is_more_data
    ):
        return Skipped(path, "a description or index")
    if document := _DOCUMENT.fullmatch(name):
        return Skipped(path, "a description or index", bool(document["more"]) and name.islower())
    if name.startswith("_") and "=" not in name:
        return Skipped(path, "its name begins with an underscore", True)
    return None


def _seldom_data(path: str) -> bool:
    """Beside other files, these describe the data."""
    return path.lower().endswith((".txt", ".json"))
