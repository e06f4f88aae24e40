"""Lists a stream's files and chooses their format, by its name or by their extensions."""

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.formats.base import Format
from raydl.formats.csv.format import CsvFormat
from raydl.formats.custom import CustomFormat, Parse
from raydl.formats.options import Options
from raydl.formats.parquet.format import ParquetFormat
from raydl.formats.tar.format import TarFormat
from raydl.formats.text.format import TextFormat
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
    "csv": CsvFormat,
    "text": TextFormat,
}


def open_format(
    paths: Paths,
    filesystem: object,
    format: str | Parse | None,
    options: Options,
    split: SplitArgument = None,
) -> Format:
    if callable(format):
        files = list_files(paths, filesystem, lambda file: True, split, options.may_filter_on)
        return CustomFormat(files, options, format)
    arguments.choice("format", format, (None, *FORMATS))
    wanted = [format] if format else FORMATS
    files = list_files(
        paths, filesystem, lambda file: format_of(file.path) in wanted, split, options.may_filter_on
    )
    format = format or _format_of_all(files)
    if options.delimiter and format != "csv":
        raise ArgumentError(f'delimiter is for CSV, but {files} is {format}. Set format="csv".')
    return FORMATS[format](files, options)


def _format_of_all(files: Listing) -> str:
    formats = list(map(format_of, files.paths))
    for number, format in enumerate(formats):
        if format is None:
            raise ArgumentError(
                f"The name of {files[number]} tells no format. Set format= to one of "
                f"{arguments.listed(FORMATS)}."
            )
        if format != formats[0]:
            raise ArgumentError(f"{files[0]} and {files[number]} differ in format. Set format=.")
    return str(formats[0])
