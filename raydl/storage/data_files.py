"""Which of a folder's files are data. Every source follows this one rule."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from raydl.errors import ArgumentError, PathError
from raydl.storage.names import format_of
from raydl.storage.retries import with_short_retry
from raydl.storage.stores import Entry, Store

COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz|z|zlib|snappy|lz4|br)"
_SYSTEM = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_BACKUP = re.compile(rf"(?i)(~|\.(bak\d*|backup|old|orig|swp|te?mp\d*))({COMPRESSED})?$")
UNFINISHED = re.compile(r"(?i)\.(part|partial|crdownload|download|incomplete)$")
_COMPANION = re.compile(
    r"(?i)\.(md|rst|ya?ml|crc|idx|index|lock|md5|sha\d+(sum)?)$|^(thumbs\.db|desktop\.ini)$"
    r"|^dataset[-_](infos?|dict|metadata)\.json$"
    r"|^(tokenizer|(tokenizer_)?config|special_tokens_map|added_tokens|vocab)\.json$"
    r"|^(vocab|merges)\.txt$"
    r"|(\.idx|[-_](doc|document|sample|shuffle)_(idx|index))\.npy$"  # Megatron caches these.
)
_DOCUMENT = re.compile(r"(?i)(readme|licen[sc]e)(?P<more>[^.]*)(\.(txt|html|pdf))?")
_TABLE_LOG = re.compile(
    r"(?P<Delta>^_delta_log$)|(?P<Hudi>^\.hoodie$)|(?P<Iceberg>/metadata/[^/]*\.metadata\.json$)"
)
_BYTES_TO_TELL_A_FORMAT = 4096


class Skipped(NamedTuple):
    path: str
    reason: str


class Choice(NamedTuple):
    chosen: list[Entry]
    skipped: list[Skipped]
    doubtful: list[Entry]  # Those of the skipped files that may be data all the same.


class _Reason(NamedTuple):
    text: str
    is_doubtful: bool = False


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM


def is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS. A partition may begin with an underscore, though."""
    return is_hidden(name) or (name.startswith("_") and not {"=", "."} & set(name))


def is_leftover(name: str) -> bool:
    """Whether the name is that of a backup, a temporary file or a description."""
    return bool(_BACKUP.search(name) or _COMPANION.search(name))


def choose(files: Sequence[Entry], is_wanted: Callable[[Entry], bool] | None) -> Choice:
    """From a folder come the files of the wanted format, or else all that may be data.

    Without `is_wanted` they were matched by a pattern, which has said what is wanted.
    """
    paths = {file.path for file in files}
    reasons = {file.path: _why_no_data(file.path, paths) for file in files}
    likely = [file for file in files if reasons[file.path] is None]
    if is_wanted is None:
        chosen = likely or list(files)
    else:
        wanted = list(filter(is_wanted, likely)) or likely
        chosen = [file for file in wanted if not _seldom_data(file.path)] or wanted

    taken = {file.path for file in chosen}
    choice = Choice(chosen, skipped=[], doubtful=[])
    for file in files:
        reason = reasons[file.path]
        # It may have led to a folder, whose name seldom has a dot.
        may_be_a_folder = reason is None and "." not in posixpath.basename(file.path)
        if file.is_dangling and (file.path in taken or may_be_a_folder):
            raise dangling(file.path)
        if file.path in taken:
            continue
        reason = reason or _Reason("another kind of file", is_doubtful=True)
        choice.skipped.append(Skipped(file.path, reason.text))
        if reason.is_doubtful and file.size:
            choice.doubtful.append(file)
    return choice


def refuse_versioned_table(place: str, skipped: Iterable[str]) -> None:
    for name in skipped:
        if log := _TABLE_LOG.search(name):
            way_out = "Ask the table's own library for its current files, and pass that list."
            if log.lastgroup == "Delta":
                way_out = "The path holds a whole table: use sources.Delta."
            raise ArgumentError(
                f"{place} holds a table of {log.lastgroup}, whose folder also keeps the files of "
                f"deleted and replaced rows. {way_out}"
            )


def dangling(path: str) -> PathError:
    return PathError(f"{path} is a link to something that does not exist. Mend it or remove it.")


def first_bytes(store: Store, file: Entry, count: int = _BYTES_TO_TELL_A_FORMAT) -> bytes:
    """Returns the start of a file: by default, enough to tell its format."""
    if not file.size:
        return b""
    read = partial(store.read, file, 0, min(file.size, count))
    return with_short_retry(read, store.scheme + file.path)


def _why_no_data(path: str, neighbours: Collection[str]) -> _Reason | None:
    name = posixpath.basename(path)
    original, suffix = posixpath.splitext(path)
    if _BACKUP.search(name):
        return _Reason("a backup or temporary file")
    if UNFINISHED.search(name):
        return _Reason("an unfinished download", is_doubtful=original not in neighbours)
    is_more_data = re.fullmatch(rf"(?i){COMPRESSED}|.*\d", suffix)  # As rotated logs are.
    describes_neighbour = original in neighbours and format_of(original) and not is_more_data
    # Hugging Face's save_to_disk writes these two.
    info = posixpath.join(posixpath.dirname(path), "dataset_info.json")
    is_saved_state = name == "state.json" and info in neighbours
    if _COMPANION.search(name) or describes_neighbour or is_saved_state:
        return _Reason("a description or index")
    if document := _DOCUMENT.fullmatch(name):
        is_doubtful = bool(document["more"]) and name.islower()  # As `license_plates.txt` is.
        return _Reason("a description or index", is_doubtful)
    if name.startswith("_") and "=" not in name:
        return _Reason("its name begins with an underscore", is_doubtful=True)
    return None


def _seldom_data(path: str) -> bool:
    """Beside other files, these describe the data."""
    return path.lower().endswith((".txt", ".json"))
