"""The one way to tell a format from a file's name or, failing that, from its first bytes."""

import re

_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
}
_SIGNATURES = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff{4}..\0\0[\x04-\x20]\0\0\0",
    "tar": rb".{257}ustar",
    "npy": rb"\x93NUMPY",
    # JPEG, PNG, GIF, WebP, TIFF, AVIF and HEIC.
    "images": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avi|hei|mif)",
    # MP4, Matroska, AVI, FLV, MPEG-PS, MPEG-TS, M2TS, WMV and MXF.
    "videos": rb"....ftyp(?!M4[AB])|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01\xba"
    rb"|G\x40.{186}G.{187}G|....G\x40.{190}G.{191}G|\x30\x26\xb2\x75|\x06\x0e\x2b\x34",
    # A length below 4 GB and its checksum, then the tag of an Example's first field.
    "tfrecord": rb"....\0\0\0\0....[\x0a\x12]",
}


def format_of(path: str) -> str | None:
    """The last extension that names a format decides, as in `user.records.csv.gz`."""
    _, *extensions = path.rpartition("/")[2].lower().split(".")
    for extension in reversed(extensions):
        if extension in _FORMATS:
            return _FORMATS[extension]
        if extension.startswith(("tfrec", "record")):  # Often with a shard's number attached.
            return "tfrecord"
    return "text" if {"txt", "text"} & set(extensions) else None


def format_of_content(start: bytes) -> str | None:
    """Returns the binary format of a file that begins with these 512 or more bytes."""
    for format, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return format
    return None


def is_sound(path: str) -> bool:
    """Whether the name is that of a sound file whose first bytes are those of a video."""
    return extension_of(path) in (".m4a", ".m4b", ".mka", ".weba", ".wma")


def extension_of(path: str) -> str:
    """Returns the last extension in lower case, or "". A shard's number is no extension."""
    _, dot, ending = path.rpartition("/")[2].rpartition(".")
    if not dot or ending.isdigit():
        return ""
    return dot + ending.lower()
