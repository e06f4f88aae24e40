"""Look at data, check it, see how fast it loads, and replay a step of a run."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from raydl.cli import bench, check, detect, inspect, preview, replay, target
from raydl.core.notebook import one_line, printable
from raydl.errors import ArgumentError, DataError, RaydlError, SampleError, TooManyBadSamples
from raydl.redaction import redact, redact_causes

_COMMANDS = {
    "inspect": inspect,
    "check": check,
    "preview": preview,
    "bench": bench,
    "replay": replay,
}
_BAD_DATA = (DataError, SampleError, TooManyBadSamples)
_EXIT_CODES = "exit codes: 0 success, 1 bad samples, 2 unusable path or arguments, 130 interrupted"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    command = _COMMANDS[options.command]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            result = command.run(options)
    except (RaydlError, OSError) as error:
        message = str(error)
        if isinstance(error, ArgumentError) and command is not replay:
            message = target.with_options_named(message)
        _say(message)
        if options.json:
            print(_as_json({"error": message}))
        return 1 if isinstance(error, _BAD_DATA) else 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        redact_causes(error)  # Python prints its traceback.
        raise
    text = _as_json(result) if options.json else printable(command.as_text(result))
    print(text)
    return 1 if result.get("bad_samples") else 0


def _say(message: str) -> None:
    print(f"raydl: {one_line(message)}", file=sys.stderr)


def _as_json(result: dict[str, Any]) -> str:
    return json.dumps(_redacted(result), indent=2)


def _redacted(value: object) -> object:
    """Redacts each string by itself, since a secret's pattern could reach into JSON's syntax."""
    if isinstance(value, dict):
        return {_redacted(name): _redacted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))  # It quotes the arguments.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("raydl", description=__doc__, epilog=_EXIT_CODES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        about = command.__doc__
        own = commands.add_parser(name, help=about, description=about, epilog=_EXIT_CODES)
        if command is not replay:  # It opens a loader, not a path.
            target.add_arguments(own, detect.FORMATS)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(own)
    return parser
