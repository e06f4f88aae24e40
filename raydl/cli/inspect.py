"""Detect the format, and print the count, schema, classes and sizes."""

import re
import statistics
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from raydl.cli import token_files
from raydl.cli.detect import EXAMPLES, Found, open_data, videos_in
from raydl.cli.target import Target
from raydl.core import notebook, schema, tree
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError
from raydl.formats.coco.annotations import UNUSED_CLASS
from raydl.imaging.encoded import read_header
from raydl.media import Limits
from raydl.sources.base import BuiltInSource, stream_summary, summary
from raydl.sources.detection import DetectionData
from raydl.sources.stream.source import Stream
from raydl.storage.threads import in_parallel

_LABEL_COLUMNS = ("label", "cls", "class", "target")
_MOST_CLASSES = 100_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--label", help="the field to count classes by; it may read all the data")


def run(options: Namespace) -> dict[str, Any]:
    found = open_data(Target.of(options))
    source = found.source
    facts: dict[str, Any] = (
        stream_summary(source) if isinstance(source, Stream) else summary(source)
    )
    if options.label:
        facts["classes"] = _classes(found, options.label)
    elif isinstance(found.data, DetectionData):
        counts = found.data.object_counts().tolist()
        facts["classes"] = dict(zip(found.data.classes(), counts, strict=True))
        if not facts["classes"].get(UNUSED_CLASS):
            facts["classes"].pop(UNUSED_CLASS, None)
    elif found.format == "parquet" and not isinstance(
        source, Stream
    ):  # It reads one column cheaply.
        name = next((n for n in _LABEL_COLUMNS if _is_a_label(facts["schema"].get(n))), None)
        classes = _classes(found, name) if name else {}
        facts["classes"] = classes if len(classes) <= _MOST_CLASSES else {}
    return {
        "format": found.format,
        "source": "Table" if type(source) is BuiltInSource else type(source).__name__,
        **_other_reading(found, options.path),
        "samples": facts.get("samples"),
        "files": sum(map(len, found.listings)),
        "bytes": sum(int(files.sizes.sum()) for files in found.listings),
        "schema": facts["schema"],
        "classes": facts.get("classes", {}),
        "image_sizes": _image_sizes(found),
        "video_sizes": _video_sizes(found),
        "skipped": {each.path: each.reason for files in found.listings for each in files.skipped},
    }


def as_text(result: dict[str, Any]) -> str:
    images, videos = (
        {side: "{least} to {most}, median {median}".format(**own) for side, own in sizes.items()}
        for sizes in (result["image_sizes"], result["video_sizes"])
    )
    size = next(
        (f"{result['bytes'] / 1000**n:.1f} {unit}")
        for n, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB"))
        if result["bytes"] >= 1000**n or n == 1
    )
    return notebook.as_text(
        {
            "format": f"{result['format']} (sources.{result['source']})",
            "if these are token IDs": result.get("as_tokens", {}),
            "samples": result["samples"] or "unknown until read; `raydl check` counts them",
            "files": f"{result['files']:,}, {size} in all",
            "schema": result["schema"],
            f"{len(result['classes']):,} classes": result["classes"],
            f"sizes of up to {EXAMPLES} images": images,
            f"sizes of up to {EXAMPLES} videos": videos,
            "passed over": result["skipped"],
        }
    )


def _other_reading(found: Found, path: str) -> dict[str, str]:
    """Nothing tells whether a row of int64 holds labels or tokens."""
    if found.format != "arrays":
        return {}
    files = [listing[number] for listing in found.listings for number in range(len(listing))]
    return {"as_tokens": token_files.line_for(path)} if token_files.flat_integers(files) else {}


def _is_a_label(kind: str | None) -> bool:
    return bool(re.fullmatch(rf"u?int\d+|bool|{schema.TEXT}", kind or ""))


def _classes(found: Found, name: str) -> dict[str, int]:
    if isinstance(found.source, Stream):
        raise ArgumentError(
            f"--label needs random access, and {found.listings[0]} can only be streamed."
        )
    labels = found.source.column(name)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels  # TFRecord has only lists.
    if labels.ndim > 1 or (labels.dtype == object and not isinstance(labels[0], str | None)):
        raise ArgumentError(f"--label needs one number or string a sample, which {name!r} lacks.")
    values, counts = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_counts=True
    )
    column, names = getattr(found.data, "class_label", None) or (None, [])
    known = dict(enumerate(names)) if column == name else {}
    shown = (str(known.get(value, value)) for value in values.tolist())
    return dict(zip(shown, counts.tolist(), strict=True))


def _image_sizes(found: Found) -> dict[str, dict[str, int]]:
    samples = found.examples if found.image_fields else []
    files = (leaf for each in samples for _, leaf in tree.leaves(each) if isinstance(leaf, bytes))
    headers = (attempt(read_header, file) for file in files)
    sizes = [header.size for header in headers if not isinstance(header, Failure)]
    frames = (sample[name] for name in found.cameras for sample in found.examples)
    sizes += [frame.shape[1:] for frame in frames if isinstance(frame, np.ndarray)]
    return _ranges(("height", "width"), sizes)


def _video_sizes(found: Found) -> dict[str, dict[str, int]]:
    if not found.video_fields:
        return {}
    from raydl.media.frame_index import index_of

    videos = (videos_in(sample, found.video_fields).values() for sample in found.examples)
    files = [file for fields in videos for own in fields for file in own]
    indexes = in_parallel(lambda file: attempt(index_of, file, Limits()), files, "Indexing videos")
    good = (index for index in indexes if not isinstance(index, Failure))
    sizes = [(*index.size, len(index), round(index.track.seconds, 1)) for index in good]
    return _ranges(("height", "width", "frames", "seconds"), sizes)


def _ranges(names: tuple[str, ...], sizes: list[Any]) -> dict[str, dict[str, int]]:
    return {
        name: {"least": min(own), "median": statistics.median_low(own), "most": max(own)}
        for name, own in zip(names, zip(*sizes, strict=True), strict=False)
    }
