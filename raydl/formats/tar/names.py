"""WebDataset's convention says which sample and field a member's name stands for."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from raydl.storage.data_files import is_hidden

T = TypeVar("T")
_DOCUMENT_NAMES = {"readme", "license", "licence"}
_DOCUMENT_EXTENSIONS = {"txt", "md", "rst", "html", "pdf"}


class NameParts(NamedTuple):
    key: str
    field: str


def name_parts(name: str) -> NameParts | None:
    """Returns a member's key and field, or `None` if it belongs to no sample."""
    path = posixpath.normpath(name)
    folder, slash, base = path.rpartition("/")
    stem, _, field = base.partition(".")
    if not field or any(is_hidden(part) and part != ".." for part in path.split("/")):
        return None
    if base.lower() == "thumbs.db" or (stem.startswith("__") and stem.endswith("__")):
        return None
    return NameParts(folder + slash + stem, field.lower())


def without_documents(
    samples: Iterable[tuple[str, dict[str, T]]],
) -> Iterator[tuple[str, dict[str, T]]]:
    """Leaves out files such as `README.txt`.

    `license.txt` is a sample if it has other members, or if its neighbours are texts as well.
    """
    in_doubt: list[tuple[str, dict[str, T]]] = []
    usual_fields: set[str] = set()

    def like_their_neighbour() -> list[tuple[str, dict[str, T]]]:
        return [(key, fields) for key, fields in in_doubt if fields.keys() == usual_fields]

    for key, fields in samples:
        name = posixpath.basename(key)
        if name.lower() in _DOCUMENT_NAMES and fields.keys() <= _DOCUMENT_EXTENSIONS:
            if name.islower():
                in_doubt.append((key, fields))
            continue
        usual_fields = set(fields)
        yield from like_their_neighbour()
        in_doubt.clear()
        yield key, fields
    yield from like_their_neighbour()
