"""Lists a stream's files and chooses their format, by its name or by their extensions."""

import posixpath
from collections.abc import Collection

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.formats.base import Format
from raydl.formats.csv.format import CsvFormat
from raydl.formats.custom import CustomFormat, Parse
from raydl.formats.options import Options
from raydl.formats.parquet.format import ParquetFormat
from raydl.formats.tar.format import TarFormat
from raydl.formats.text.format import TextFormat
from raydl.formats.text.json_array import JsonArrayFormat, begins_with_an_array
from raydl.formats.text.json_lines import JsonLinesFormat
from raydl.formats.tfrecord.format import TFRecordFormat
from raydl.storage.listing import Listing, Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument

FORMATS: dict[str, type[Format]] = {
    "parquet": ParquetFormat,
    "tfrecord": TFRecordFormat,
    "tar": TarFormat,
    "jsonl": JsonLinesFormat,
    "json": JsonArrayFormat,
    "csv": CsvFormat,
    "text": TextFormat,
}
_NAMED_AS = {"json": "jsonl"}  # Only their content tells these apart.


def open_format(
    paths: Paths,
    filesystem: object,
    format: str | Parse | None,
    options: Options,
    split: SplitArgument = None,
    among: Collection[str] = tuple(FORMATS),
) -> Format:
    """`among` has the formats that the source takes."""
    if callable(format):
        files = list_files(paths, filesystem, lambda file: True, split, options.may_filter_on)
        return CustomFormat(files, options, format)
    arguments.choice("format", format, (None, *among))
    wanted = [_NAMED_AS.get(format, format)] if format else among
    files = list_files(
        paths, filesystem, lambda file: format_of(file.path) in wanted, split, options.may_filter_on
    )
    format = format or _format_of_all(files, among)
    is_named_json = ".json." in f"{posixpath.basename(files.paths[0]).lower()}."
    if format == "json" or (format == "jsonl" and is_named_json):
        format = "json" if begins_with_an_array(files) else "jsonl"
    if options.delimiter and format != "csv":
        raise ArgumentError(f'delimiter is for CSV, but {files} is {format}. Set format="csv".')
    return FORMATS[format](files, options)


def _format_of_all(files: Listing, among: Collection[str]) -> str:
    formats = list(map(format_of, files.paths))
    for number, format in enumerate(formats):
        if format is None:
            raise ArgumentError(
                f"The name of {files[number]} tells no format. Set format= to one of "
                f"{arguments.listed(among)}."
            )
        if format not in among:
            raise ArgumentError(f"{files[number]} is not in one of {arguments.listed(among)}.")
        if format != formats[0]:
            raise ArgumentError(f"{files[0]} and {files[number]} differ in format. Set format=.")
    return str(formats[0])
