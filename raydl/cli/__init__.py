"""Look at data, check it, and see how fast it loads."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence

from raydl.cli import bench, check, detect, inspect, preview, target
from raydl.core.notebook import one_line, printable
from raydl.errors import ArgumentError, DataError, RaydlError, SampleError, TooManyBadSamples

_COMMANDS = {"inspect": inspect, "check": check, "preview": preview, "bench": bench}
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
        if isinstance(error, ArgumentError):
            message = target.with_options_named(message)
        _say(message)
        if options.json:
            print(json.dumps({"error": message}))
        return 1 if isinstance(error, _BAD_DATA) else 2
    except KeyboardInterrupt:
        return 130
    text = json.dumps(result, indent=2) if options.json else printable(command.as_text(result))
    print(text)
    return 1 if result.get("bad_samples") else 0


def _say(message: str) -> None:
    print(f"raydl: {one_line(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("raydl", description=__doc__, epilog=_EXIT_CODES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        about = command.__doc__
        own = commands.add_parser(name, help=about, description=about, epilog=_EXIT_CODES)
        target.add_arguments(own, detect.FORMATS)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(own)
    return parser
