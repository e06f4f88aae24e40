"""Detect the format, and print the count, schema, classes and sizes."""

import statistics
from argparse import ArgumentParser, Namespace
from typing import Any

from raydl import notebook, tree
from raydl.cli.detect import Data
from raydl.failure import Failure, attempt
from raydl.labels import counted
from raydl.transforms.pixels.encoded import read_header

_MEASURED = 100
_LABEL_COLUMNS = ("label", "cls", "class", "target")
_MOST_CLASSES = 100_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--label", help="the field to count classes by; it may read all the data")


def run(data: Data, options: Namespace) -> dict[str, Any]:
    facts = data.source._facts()
    cheap = [
        name for name in _LABEL_COLUMNS if name in facts["schema"] and data.format == "parquet"
    ]
    label = options.label or next(iter(cheap), None)
    if label and not data.is_stream and not facts["classes"]:
        classes = counted(data.source.column(label))
        facts["classes"] = classes if options.label or len(classes) <= _MOST_CLASSES else {}
    return {
        "format": data.format,
        "source": type(data.source).__name__,
        "samples": facts.get("samples"),
        "files": len(data.files),
        "bytes": int(data.files.sizes.sum()),
        "schema": facts["schema"],
        "classes": facts.get("classes", {}),
        "image_sizes": _image_sizes(data),
    }


def as_text(result: dict[str, Any]) -> str:
    sizes = {
        side: "{least} to {most}, median {median}".format(**own)
        for side, own in result["image_sizes"].items()
    }
    size = next(
        (f"{result['bytes'] / 1000**n:.1f} {unit}")
        for n, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB"))
        if result["bytes"] >= 1000**n or n == 1
    )
    return notebook.as_text(
        {
            "format": f"{result['format']} (sources.{result['source']})",
            "samples": result["samples"] or "unknown until read; `raydl check` counts them",
            "files": f"{result['files']:,}, {size} in all",
            "schema": result["schema"],
            f"{len(result['classes']):,} classes": result["classes"],
            f"sizes of up to {_MEASURED} images": sizes,
        }
    )


def _image_sizes(data: Data) -> dict[str, dict[str, int]]:
    samples = data.examples(_MEASURED) if data.image_fields else []
    files = (leaf for each in samples for _, leaf in tree.leaves(each) if isinstance(leaf, bytes))
    headers = (attempt(read_header, file) for file in files)
    sizes = [header.size for header in headers if not isinstance(header, Failure)]
    return {
        side: {"least": min(own), "median": statistics.median_low(own), "most": max(own)}
        for side, own in zip(("height", "width"), zip(*sizes, strict=True), strict=False)
    }
