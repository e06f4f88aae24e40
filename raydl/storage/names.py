"""The one way to tell a format from a file's name."""

_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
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
