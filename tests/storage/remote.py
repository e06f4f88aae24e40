"""Sources over the `blobs` fixture, wherever it is served."""

from raydl import sources
from testbed.writers import TFRECORD_COLUMNS
from tests.helpers.support import loader, rows

INDEXED = {
    "tar": sources.WebDataset,
    "tfrecord": lambda path, **options: sources.TFRecord(path, TFRECORD_COLUMNS, **options),
    "parquet": sources.Parquet,
}


def shards_of(kind):
    return f"{kind}/{{000..002}}.{kind}"


def stream(path, **options):
    columns = TFRECORD_COLUMNS if "tfrecord" in str(path) else None
    return sources.Stream(path, shuffle_buffer=8, lanes=3, columns=columns, **options)


def named_files(root, **options):
    return sources.Table({"n": range(40)}, files={"image": f"{root}/{{n}}.jpg"}, **options)


def epoch(source, **options):
    return list(map(rows, loader(source, 16, **options)))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())
