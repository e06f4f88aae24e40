"""Each format that a stream reads, as blocks of rows."""

import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydl.core import arguments, tree
from raydl.core.columns import as_rows
from raydl.core.failure import Failure
from raydl.errors import ArgumentError, DataError, describe
from raydl.formats import arrow, parquet, tar, tfrecord
from raydl.formats import csv as csv_files
from raydl.formats.blocks import (
    Block,
    Options,
    Record,
    Rows,
    in_blocks,
    lines,
    one_by_one,
    require_utf8,
)
from raydl.formats.opening import codec_of, open_plain
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

NAMES = {
    "parquet": r"\.(parquet|parq|pq)(\.|$)",
    "tfrecord": r"\.tfrec|\.record",
    "tar": r"\.(tar|tgz)(\.|$)",
    "jsonl": r"\.(jsonl|ndjson|json)(\.|$)",
    "csv": r"\.(csv|tsv)(\.|$)",
}
_ROWS_A_TABLE = 8192
_OWN_ROWS_A_BLOCK = 64  # Of a user's reader, whose rows may be of any size.


def guess(file: File) -> str:
    name = file.path.rpartition("/")[2]
    for format, pattern in NAMES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return format
    raise ArgumentError(
        f"The name of {file} tells no format. Set format= to one of {arguments.listed(NAMES)}."
    )


def prepare_columns(format: Any, columns: Any, first: File, fetcher: Fetcher, limit: int) -> Any:
    """The `columns` of `Options`. Only CSV has to look at a file for them."""
    if format == "tfrecord":
        return tfrecord.check_columns(columns)
    if isinstance(columns, pa.Schema):
        columns = dict(zip(columns.names, columns.types, strict=True))
    if columns is not None and not isinstance(columns, Mapping):
        columns = dict.fromkeys(arguments.names("columns", columns))
    for name, kind in (columns or {}).items():
        if kind is not None and (format == "tar" or not isinstance(kind, pa.DataType)):
            raise ArgumentError(f"columns[{name!r}] must be an Arrow type (but not for tar files).")
    return (
        csv_files.column_types(first, fetcher, Options(columns, limit))
        if format == "csv"
        else columns
    )


def read_blocks(format: Any, file: File, fetcher: Fetcher, options: Options) -> Iterator[Block]:
    if format == "parquet":
        return _parquet(file, fetcher, options)
    plain = open_plain(file, fetcher)
    if callable(format):
        return _own(format, plain, options)
    readers = {"tfrecord": _tfrecord, "tar": _tar, "jsonl": _json_lines, "csv": csv_files.blocks}
    return readers[format](plain, file, options)


def _parquet(file: File, fetcher: Fetcher, options: Options) -> Iterator[Block]:
    if not file.size:
        return
    with parquet.as_data_error(file, "its footer"):
        if codec_of(RangeFile(file, fetcher), file):  # Parquet is read from its end.
            whole = open_plain(file, fetcher).read(options.max_record_bytes + 1)
            options.check_size(file, "offset 0", len(whole))
            unpacked = pq.ParquetFile(pa.BufferReader(whole))
            metadata, read = unpacked.metadata, unpacked.read_row_group
        else:
            metadata = parquet.read_metadata(file, fetcher)
            read = partial(parquet.read_row_group, file, metadata, fetcher=fetcher)
        stored = metadata.schema.to_arrow_schema().names
    partitions = {
        k: v[0] for k, v in parquet.hive_partitions([file.path.rpartition("/")[0]]).items()
    }

    def load(group: int) -> Any:
        names = parquet.choose_columns(
            options.columns, list(dict.fromkeys([*stored, *partitions])), str(file)
        )
        with parquet.as_data_error(file, f"row group {group}"):
            table = read(group, [name for name in names if name in stored])
        rows = metadata.row_group(group).num_rows
        found = {n: table[n] if n in stored else pa.repeat(partitions[n], rows) for n in names}
        return _typed(pa.table(found), options)

    def cut(group: Callable[[], Any], first_row: int, start: int) -> Rows:
        table = group().slice(start, _ROWS_A_TABLE)
        return Rows(table, range(first_row + start, first_row + start + table.num_rows))

    first_row = 0
    for number in range(metadata.num_row_groups):
        rows, group = metadata.row_group(number).num_rows, cache(partial(load, number))
        yield from (
            partial(cut, group, first_row, start) for start in range(0, rows, _ROWS_A_TABLE)
        )
        first_row += rows


def _tfrecord(plain: Any, file: File, options: Options) -> Iterator[Block]:
    def records() -> Iterator[Record]:
        offset = 0
        for number, header in enumerate(iter(partial(plain.read, tfrecord.HEADER.size), b"")):
            size = tfrecord.length_in(header)
            if size is not None and size > options.max_record_bytes:
                options.check_size(file, f"offset {offset}", size)
            body = b"" if size is None else plain.read(size + tfrecord.FOOTER.size)
            if size is None or len(body) < size + tfrecord.FOOTER.size:
                raise DataError(
                    f"{file} is cut off, damaged or no TFRecord file at offset {offset}."
                )
            yield Record(number, size, body)
            offset += len(header) + len(body)

    return in_blocks(
        records(), one_by_one(partial(tfrecord.parse, columns=options.columns), "record")
    )


def _tar(plain: Any, file: File, options: Options) -> Iterator[Block]:
    def members() -> Iterator[tuple[str, str, bytes]]:
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=tar.StrictHeader) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                parts = tar.name_parts(info.name)
                if parts and (info.islnk() or info.issym()):
                    raise DataError(
                        f"{file}: {info.name!r} is a link. Pack it with tar --dereference."
                    )
                if parts and info.isfile() and (not options.columns or parts[1] in options.columns):
                    options.check_size(file, f"offset {info.offset}", info.size)
                    yield *parts, archive.extractfile(info).read()  # type: ignore[union-attr]

    def records() -> Iterator[Record]:
        try:
            for number, (_, own) in enumerate(
                itertools.groupby(members(), lambda member: member[0])
            ):
                fields = {field: data for _, field, data in own}
                yield Record(number, sum(map(len, fields.values())), fields)
        except tarfile.TarError as error:
            raise DataError(f"{file} is cut off, damaged or no tar file: {error}.") from error

    def parse(fields: dict[str, bytes]) -> Any:
        return _chosen({name: tar.decode(name, fields[name]) for name in sorted(fields)}, options)

    return in_blocks(records(), one_by_one(parse, "sample"))


def _json_lines(plain: Any, file: File, options: Options) -> Iterator[Block]:
    def records() -> Iterator[Record]:
        for number, line in enumerate(lines(plain, file, options), 1):
            if number == 1 and re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line):
                raise DataError(f"{file} is one JSON document, not JSON Lines with a row a line.")
            if not line.isspace():
                yield Record(number, len(line), line)

    def parse(line: str) -> Any:
        require_utf8(line)
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise DataError(f"it is not JSON: {error.msg} at character {error.pos + 1}") from None
        if not isinstance(row, dict):
            raise DataError(f"it holds {line.strip()!r:.40}, not an object")
        return _chosen(row, options)

    return in_blocks(records(), one_by_one(parse, "line"))


def _own(read: Callable[[io.BufferedReader], Any], plain: Any, options: Options) -> Iterator[Block]:
    """A user's function of a file, which yields rows or Arrow batches."""
    count = 0
    for is_table, run in itertools.groupby(
        read(plain), lambda item: isinstance(item, pa.Table | pa.RecordBatch)
    ):
        while items := list(itertools.islice(run, 1 if is_table else _OWN_ROWS_A_BLOCK)):
            if is_table:
                rows: Any = _typed(pa.table(items[0]), options)
            else:
                rows = [_chosen(tree.as_sample(item), options) for item in items]
            yield partial(Rows, rows, range(count, count + len(rows)))
            count += len(rows)


def _typed(table: Any, options: Options) -> Any:
    wanted = options.columns or dict.fromkeys(table.column_names)
    try:
        types = {name: kind or arrow.plain_type(table[name].type) for name, kind in wanted.items()}
        return pa.table({name: table[name].cast(kind) for name, kind in types.items()})
    except (pa.ArrowException, KeyError) as error:
        raise DataError(f"The rows do not fit columns=: {describe(error)}") from None


def _chosen(row: Any, options: Options) -> Any:
    if options.columns is None:
        return row
    if missing := [name for name in options.columns if name not in row]:
        return Failure(
            DataError(f"it lacks {arguments.listed(missing)}, and has {arguments.listed(row)}")
        )
    typed = {name: [row[name]] for name, kind in options.columns.items() if kind is not None}
    if typed:
        table = _typed(pa.table(typed), Options({n: options.columns[n] for n in typed}, 0))
        row = {**row, **as_rows(arrow.to_columns(table))[0]}
    return {name: row[name] for name in options.columns}
