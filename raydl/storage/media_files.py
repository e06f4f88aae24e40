"""Which files are images and which are videos, where a file is a sample."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raydl.storage.data_files import UNFINISHED, first_bytes, is_leftover
from raydl.storage.listing import File
from raydl.storage.names import extension_of, format_of, format_of_content, is_sound
from raydl.storage.stores import Entry, Store

_MPEG_PACKET = 188
_LARGE_FOR_SOURCE_CODE = 64 << 10
_MOST_OPENED = 4  # Of each unknown extension.
_MOST_EXTENSIONS = 32


@dataclass(frozen=True)
class MediaKind:
    field: str
    extensions: tuple[str, ...]
    undecodable: tuple[str, ...]  # Files of this kind in formats that raydl cannot decode.

    def is_readable(self, store: Store, root: str, file: Entry) -> bool:
        """Here and below, a file's path is relative to `root`."""
        extension = extension_of(file.path)
        if extension not in self.extensions:
            return False
        return extension not in (".ts", ".mts") or not _is_typescript(store, _below(root, file))

    def includes(self, file: File) -> bool:
        """Whether the file is of this kind, even if it is in a format that cannot be decoded."""
        entry = Entry(file.path, file.size, file.modified)
        return extension_of(file.path) in self.undecodable or self.is_readable(
            file.store, "", entry
        )

    def overlooked(
        self, store: Store, root: str, taken: Sequence[Entry], others: Sequence[Entry]
    ) -> list[Entry]:
        """Returns those of `others` that are of this kind, in spite of their names.

        A file that shares its stem with a taken one is that sample in another form, as a camera's
        raw file is beside its JPEG.
        """
        by_extension = defaultdict(list)
        for file in others:
            name = posixpath.basename(file.path)
            if file.size and not (is_leftover(name) or format_of(name) or is_sound(name)):
                by_extension[extension_of(name)].append(file)
        if not by_extension:
            return []

        known = {name for file in taken for name in (file.path, _stem(file.path))}
        found = []
        for number, (extension, files) in enumerate(by_extension.items()):
            files = [file for file in files if _stem(UNFINISHED.sub("", file.path)) not in known]
            if extension in self.undecodable:
                found += files
            elif number < _MOST_EXTENSIONS:
                largest = sorted(files, key=lambda file: file.size or 0)[-_MOST_OPENED:]
                if any(self._holds_one(store, _below(root, file)) for file in largest):
                    found += files
        return found

    def _holds_one(self, store: Store, file: Entry) -> bool:
        return format_of_content(first_bytes(store, file)) == f"{self.field}s"


IMAGES = MediaKind(
    "image",
    extensions=(
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
        *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
        *(".jif", ".pjpeg", ".mpo", ".apng", ".j2k", ".jpf", ".jpx"),
    ),
    undecodable=(
        *(".heic", ".heif", ".jxl", ".tga", ".psd", ".exr", ".dcm", ".pcx", ".qoi", ".dds"),
        *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
    ),
)
VIDEOS = MediaKind(
    "video",
    extensions=(
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts"),
        *(".ts", ".m2ts", ".m2t", ".3gp", ".3g2", ".flv", ".f4v", ".qt", ".vob", ".ogv", ".divx"),
        *(".wmv", ".asf", ".mxf", ".dv", ".nut", ".ivf", ".y4m", ".m2v"),
        *(".h264", ".h265", ".hevc"),
    ),
    undecodable=(".rm", ".rmvb", ".braw", ".r3d", ".wtv"),
)


def _is_typescript(store: Store, file: Entry) -> bool:
    """TypeScript shares its extensions with MPEG transport streams, which are not text."""
    size = file.size or 0
    if not size:  # An empty video is a bad sample.
        return False
    is_whole_packets = size % _MPEG_PACKET == 0 or size % (_MPEG_PACKET + 4) == 0
    if is_whole_packets and size > _LARGE_FOR_SOURCE_CODE:  # This spares a request for each video.
        return False
    return b"\0" not in first_bytes(store, file)


def _below(root: str, file: Entry) -> Entry:
    return file._replace(path=posixpath.join(root, file.path))


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]
