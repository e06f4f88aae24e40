"""Refuses a folder in which a file that would be left out looks like more of the data.

Names settle most cases. For the others, the first bytes of a few files of each extension do.
"""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.storage.data_files import COMPRESSED, UNFINISHED, first_bytes
from raydl.storage.names import extension_of, format_of, format_of_content, is_sound
from raydl.storage.stores import Entry, Store

_SIDECAR = re.compile(
    r"(?i)(?<![a-z])(infos?|meta|metadata|schema|config|manifest|index|stats?|statistics|state"
    r"|features?|vocab|merges|tokenizer|(special|added)_tokens|summary|(check|md5|sha\d+)sums?)"
    r"(?![a-z])"
)
_TRAILER = re.compile(rf"(?i)({COMPRESSED}|\.\d+)+$")  # Of a compressed or rotated file.
_BOM = b"\xef\xbb\xbf"
# Of a row on one line, or of one in an array. An object that spreads over lines is a document.
_FIRST_KEY = re.compile(rb'\s*(?:\[\s*\{\s*|\{ *)("[^"]*")')
_JSON_LINES = re.compile(rb"\s*\{.*\}[ \r]*\n\s*\{")
_TEXT_FORMATS = ("jsonl", "csv", "text")
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_COMPRESSED_BYTES = 1 << 20  # These hold a whole block of each codec.
_BYTES_OF_ROWS = 4096
_MOST_OPENED = 8  # Of each extension.
_MOST_EXTENSIONS = 32


def refuse_data(
    store: Store, pattern: str, chosen: Sequence[Entry], doubtful: Sequence[Entry]
) -> None:
    """Raises an error if any of `doubtful` seems to hold the same kind of data as `chosen`."""
    if not (chosen and doubtful):
        return
    data = _ChosenData(store, chosen)
    sidecars = []
    by_extension = defaultdict(list)
    for file in sorted(doubtful, key=_size, reverse=True):
        if _SIDECAR.search(posixpath.basename(file.path)):
            sidecars.append(file)
        else:
            by_extension[extension_of(file.path)].append(file)

    suspects = list(filter(data.has_rows_like, sidecars[:_MOST_OPENED]))
    for files in list(by_extension.values())[:_MOST_EXTENSIONS]:
        if data.is_outweighed_by(files):
            suspects += files
        else:
            suspects += filter(data.resembles, files[:_MOST_OPENED])
    if not suspects:
        return
    names = sorted(store.scheme + file.path for file in suspects)
    way_out = "move them away"
    if narrower := _glob_of(chosen, doubtful):
        way_out = f"give the glob {store.scheme + narrower!r}"
    raise ArgumentError(
        f"{store.scheme}{pattern} has files that seem to be data, but whose names differ from "
        f"those of the others: {arguments.listed(names, 5)}. To leave them out, {way_out}. To "
        "read them too, rename them, or list all the files yourself."
    )


class _ChosenData:
    """The files that will be read, to compare others with."""

    def __init__(self, store: Store, files: Sequence[Entry]) -> None:
        self._store = store
        self._files = files
        self._paths = {file.path for file in files}
        self._formats = {format_of(file.path) for file in files}
        self._extensions = {extension_of(file.path) for file in files}

    def is_outweighed_by(self, files: Sequence[Entry]) -> bool:
        """Whether these are numbered text files, beside which the chosen ones are a footnote."""
        are_shards = len(files) > len(self._files) and all(
            format_of(file.path) in _TEXT_FORMATS and re.search(r"\d", os.path.basename(file.path))
            for file in files
        )
        is_text = self._formats <= set(_TEXT_FORMATS)
        return are_shards and is_text and sum(map(_size, files)) > sum(map(_size, self._files))

    def resembles(self, file: Entry) -> bool:
        name = posixpath.basename(file.path)
        whole = UNFINISHED.sub("", file.path)
        plain = _TRAILER.sub("", whole)
        if plain in self._paths and not whole[-1].isdigit():  # It is a compressed copy.
            return False
        format = format_of(name)
        if format and format not in self._formats:
            return False
        is_named_alike = bool(format) or extension_of(plain) in self._extensions
        content_tells = format == "jsonl" or self._format_of_content
        if is_named_alike and (plain != file.path or not content_tells):
            return True

        start = self._start_of(file)
        if self._format_of_content:
            return format_of_content(start) == self._format_of_content and not is_sound(name)
        has_extension = bool(extension_of(plain))
        if has_extension and not format:
            return False
        if "jsonl" in self._formats and plain == file.path:
            return self._holds_json_rows(start)
        return any(map(str.isdigit, name))  # As `part-0001` has, and `Makefile` has not.

    def has_rows_like(self, file: Entry) -> bool:
        """Whether the file has several lines of JSON, which begin as those of the data do."""
        if "jsonl" not in self._formats or format_of(file.path) not in ("jsonl", None):
            return False
        start = self._start_of(file)
        key = _first_key(start)
        return bool(key and key == _first_key(self._first_rows) and _JSON_LINES.match(start))

    def _holds_json_rows(self, start: bytes) -> bool:
        """A lone object or an array holds rows if it begins with a key that the data has."""
        if _JSON_LINES.match(start):
            return True
        key = _first_key(start)
        if key is None:
            return False
        are_keys_unknown = _first_key(self._first_rows) is None
        return are_keys_unknown or key + b":" in self._first_rows

    def _start_of(self, file: Entry) -> bytes:
        return first_bytes(self._store, file).removeprefix(_BOM)

    @cached_property
    def _start(self) -> bytes:
        return self._start_of(max(self._files, key=_size))

    @cached_property
    def _first_rows(self) -> bytes:
        """The start of the data as text, if it can be decompressed here."""
        file = max(self._files, key=_size)
        codec = _CODECS.get(extension_of(file.path))
        if codec is None:
            return self._start
        compressed = pa.py_buffer(first_bytes(self._store, file, _COMPRESSED_BYTES))
        try:
            return pa.input_stream(compressed, codec).read(_BYTES_OF_ROWS).removeprefix(_BOM)
        except OSError:  # The reader of the format will say what is wrong with it.
            return b""

    @cached_property
    def _format_of_content(self) -> str | None:
        return format_of_content(self._start)


def _glob_of(chosen: Sequence[Entry], unwanted: Sequence[Entry]) -> str | None:
    """Returns a glob that matches all the chosen files and no unwanted one, if it finds one."""
    folders = {posixpath.dirname(file.path) for file in chosen}
    folder = glob.escape(posixpath.commonpath(list(folders)))
    if len(folders) > 1:
        folder += "/**"

    names = [posixpath.basename(file.path) for file in chosen]
    endings = sorted({posixpath.splitext(name)[1] for name in names})
    ending = endings[0]
    if len(endings) > 1:
        ending = "{" + ",".join(endings) + "}"

    # Where the extension does not tell them apart, the start of the name may.
    others = [posixpath.basename(file.path) for file in unwanted]
    alike = [name for name in others if name.endswith(tuple(endings))]
    if not alike:
        return f"{folder}/*{ending}"
    shared = os.path.commonprefix([posixpath.splitext(name)[0] for name in names])  # noqa: RUF071
    if not any(name.startswith(shared) for name in alike):
        return f"{folder}/{glob.escape(shared)}*{ending}"
    initials = "".join(sorted({name[0] for name in alike}))
    if not any(name[0] in initials for name in names):
        return f"{folder}/[!{initials}]*{ending}"
    return None


def _first_key(start: bytes) -> bytes | None:
    match = _FIRST_KEY.match(start)
    return match[1] if match else None


def _size(file: Entry) -> int:
    return file.size or 0
