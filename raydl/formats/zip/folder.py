"""Shows a zip archive as a folder, so that its files are chosen by the rules for folders."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import closing

from raydl.errors import DataError
from raydl.formats.zip.members import Member, members_of, unpack
from raydl.storage.data_files import is_hidden
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing
from raydl.storage.stores import Entry, Skip, Store, Version

_LARGEST_LOOKED_INTO = 64 << 20


def archive_at(store: Store, path: str) -> Listing | None:
    """Returns the archive of a path such as `photos.zip`, or `photos.zip/train` within it."""
    for match in re.finditer(r"(?i)\.zip(?=/|$)", path):
        found = store.stat(path[: match.end()])
        if found and found.size is not None:
            folder, name = posixpath.split(path[: match.end()])
            archive = Listing.of(store, folder, [found._replace(path=name)])
            archive.require_ranges()
            return archive
    return None


class ZipFolder(Store):
    """A member's path is that of the archive, a slash and its name. It is only for listing."""

    is_remote = False

    def __init__(self, archive: File) -> None:
        super().__init__()
        self.scheme = archive.store.scheme
        self._archive = archive
        self.members: dict[str, Member] = {}
        self._folders = {archive.path}
        with closing(Fetcher()) as fetcher:
            for member in members_of(archive, fetcher):
                self._add(member)

    def stat(self, path: str) -> Entry | None:
        if path in self.members:
            return Entry(path, self.members[path].packing.size)
        return Entry(path, None) if path in self._folders else None

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        for path in (*self._folders, *self.members):
            if not path.startswith(f"{root}/"):
                continue
            below = path.removeprefix(f"{root}/")
            parts = below.split("/")
            if (deep or len(parts) == 1) and not any(map(skip, parts)):
                member = self.members.get(path)
                yield Entry(below, member.packing.size if member else None)

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        member = self.members[file.path]
        if member.packing.size > _LARGEST_LOOKED_INTO:
            return b""
        store, path, size, modified = self._archive
        stored = store.read(Entry(path, size, modified), member.offset, member.length)
        try:
            return unpack(stored, member.packing)[offset:][:length]
        except DataError as error:
            raise DataError(f"{self.scheme}{file.path}: {error}.") from None

    def version(self, file: Entry, in_parts: bool) -> Version:
        return None

    def lone_folder(self) -> str | None:
        """Returns the name of the folder that holds all files, as `zip -r` makes one."""
        entries = list(self.walk(self._archive.path, is_hidden, deep=False))
        if len(entries) == 1 and entries[0].size is None:
            return entries[0].path
        return None

    def _add(self, member: Member) -> None:
        path = f"{self._archive.path}/{member.name}"
        if path in self.members:
            raise DataError(f"{self._archive} has two members called {member.name!r}.")
        if not path.endswith("/"):
            self.members[path] = member
        folder = path.rpartition("/")[0]
        while folder not in self._folders:
            self._folders.add(folder)
            folder = folder.rpartition("/")[0]
