"""The options that say what data to open."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NamedTuple

_ARGUMENT = re.compile(r" (format|split|delimiter|classes|extensions|length|dtype)=")


class Target(NamedTuple):
    path: str
    format: str | None = None
    split: list[str] | None = None
    delimiter: str | None = None
    classes: list[str] | None = None
    extensions: list[str] | None = None
    length: int | None = None
    dtype: str | None = None

    @classmethod
    def of(cls, options: Namespace) -> "Target":
        return cls(*(getattr(options, name) for name in cls._fields))


def add_arguments(parser: ArgumentParser, formats: Sequence[str]) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, folder, quoted glob or URI")
    parser.add_argument("--format", choices=formats, help="by default, the files' names decide")
    parser.add_argument("--split", type=_names, help="such as train, train,val or all")
    parser.add_argument("--delimiter", help="of CSV files; by default it is detected")
    parser.add_argument(
        "--classes", type=_names, help='the subfolders of images or videos, such as cat,dog or ""'
    )
    parser.add_argument(
        "--extensions", type=_names, help="of the images or videos to read, such as jpg,png"
    )
    parser.add_argument("--length", type=int, help="of each window of token files")
    parser.add_argument("--dtype", help="of raw token files, such as uint16")


def with_options_named(message: str) -> str:
    """The sources' errors advise Python arguments. This adds the options that stand for them."""
    names = dict.fromkeys(_ARGUMENT.findall(message))
    if not names:
        return message
    return f"{message} On the command line, use {' or '.join(f'--{name}' for name in names)}."


def _names(text: str) -> list[str]:
    return text.split(",") if text else []
