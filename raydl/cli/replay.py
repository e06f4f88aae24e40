"""Print or draw the rows of one step of a run, and say where they are stored."""

import importlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from raydl.cli import preview
from raydl.core import arguments, tree
from raydl.core.notebook import one_line
from raydl.errors import ArgumentError, describe
from raydl.loader import Loader
from raydl.order.position import Position
from raydl.order.state import position_of
from raydl.runtime.replay import Replay
from raydl.text import loading

Decode = Callable[[list[int]], str]
_MOST_VALUES = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "loader", metavar="MODULE:FUNCTION", help="it takes no arguments and returns the Loader"
    )
    parser.add_argument("--epoch", type=int, help="by default the state's, or else 0")
    parser.add_argument("--step", type=int, help="by default the state's next one")
    parser.add_argument("--state", type=Path, help="a JSON file of a state from before the step")
    parser.add_argument("--remix", action="store_true", help="the state is of another mix")
    parser.add_argument("--rebatch", action="store_true", help="or of another batch size")
    parser.add_argument("--rows", type=int, nargs="+", help="positions in the global batch; all")
    parser.add_argument("--tokenizer", help="a name or path, to print input_ids as text")
    parser.add_argument("--width", type=int, default=200, help="characters of a text; 0 for all")
    parser.add_argument("-o", "--output", type=Path, help="draws the images, as in grid.png")


def run(options: Namespace) -> dict[str, Any]:
    if options.output:
        preview.require_an_image_name(options.output)
    width = arguments.integer("--width", options.width) or None
    state = _read_state(options.state) if options.state else None
    epoch, step = _position(options, state)
    decode = _decoder(options.tokenizer) if options.tokenizer else None
    with _build(options.loader) as loader:
        replay = loader._replay(epoch, step, state, rebatch=options.rebatch, remix=options.remix)  # noqa: SLF001
        origins = replay.origins()
        positions = _positions(options.rows, len(origins))
        if options.output:
            _draw(replay, positions, loader).save(options.output)
        delivery = replay.samples()

    indices = delivery.rows.indices.tolist() if replay.has_indices else None
    rows = []
    for position in positions:
        is_valid = bool(delivery.valid[position])
        row = {
            "position": position,
            "valid": is_valid,
            "index": indices[position] if indices and is_valid else None,
            "origins": [origin._asdict() for origin in origins[position]],
            "fields": _fields(delivery.batch[position], decode, width) if is_valid else {},
        }
        rows.append(row)
    output = options.output and str(options.output)
    return {"epoch": epoch, "step": step, "rows": rows, "output": output}


def as_text(result: dict[str, Any]) -> str:
    """No sample's text can begin a line, and so pass for a part of the report."""
    lines = [f"Epoch {result['epoch']}, step {result['step']}"]
    for row in result["rows"]:
        index = "" if row["index"] is None else f", sample {row['index']}"
        lines.append(f"Row {row['position']}{index}{'' if row['valid'] else ', a filler'}")
        for origin in row["origins"]:
            file = f", {origin['file']}" if origin["file"] else ""
            lines.append(f"  from source {origin['source']}{file}, row {origin['row']}")
        lines += [f"  {name}: {value}" for name, value in row["fields"].items()]
    if result["output"]:
        lines.append(f"Saved {result['output']}.")
    return "\n".join(map(one_line, lines))


def _build(name: str) -> Loader[Any]:
    module_name, _, function_name = name.rpartition(":")
    if not module_name or module_name.endswith(".py") or module_name.startswith("."):
        raise ArgumentError(f"{name!r} is not a module and a function, such as train:make_loader.")
    if os.getcwd() not in sys.path:  # As for `python -m`.
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"Cannot import {module_name!r}: {error}.") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ArgumentError(f"The module {module_name!r} has no function {function_name!r}.")
    loader = function()
    if not isinstance(loader, Loader):
        raise ArgumentError(f"{name} returned a {type(loader).__name__}, not a raydl.Loader.")
    return loader


def _read_state(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ArgumentError(
            f"{path} is not JSON ({describe(error)}). Save the loader's state_dict() by itself, "
            "with json.dump."
        ) from None


def _position(options: Namespace, state: Any) -> tuple[int, int]:
    if state is None and options.step is None:
        raise ArgumentError("Give --step, or --state for the step that follows it.")
    saved = Position(0, 0) if state is None else position_of(state)
    epoch = saved.epoch if options.epoch is None else options.epoch
    return epoch, saved.step if options.step is None else options.step


def _positions(chosen: list[int] | None, count: int) -> list[int]:
    if chosen and not 0 <= min(chosen) <= max(chosen) < count:
        raise ArgumentError(f"--rows must lie from 0 to {count - 1}, as this step's rows do.")
    return chosen or list(range(count))


def _decoder(name: str) -> Decode:
    tokenizer = loading.load(name).original
    return lambda tokens: tokenizer.decode(tokens, skip_special_tokens=False)


def _draw(replay: Replay, positions: list[int], loader: Loader[Any]) -> Any:
    from raydl.display import grid

    classes = getattr(loader._source, "classes", [])  # noqa: SLF001
    return grid.draw_step(replay, positions, classes)


def _fields(sample: Any, decode: Decode | None, width: int | None) -> dict[str, str]:
    shown = {tree.dotted(path): _shown(value, width) for path, value in tree.leaves(sample)}
    if decode and isinstance(sample, dict) and "input_ids" in sample:
        tokens = np.asarray(sample["input_ids"])
        segments = np.asarray(sample.get("segment_ids", np.ones_like(tokens)))
        for segment in np.unique(segments[segments > 0]).tolist():
            text = decode(tokens[segments == segment].tolist())
            shown[f"document {segment}"] = _shown(text, width)
    return shown


def _shown(value: object, width: int | None) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if not hasattr(value, "shape") or not value.shape:
        text = str(value)
        return text if width is None or len(text) <= width else f"{text[:width]}..."
    array = np.asarray(value)
    if array.ndim > 1:
        return f"{array.dtype} of shape {array.shape}"
    if width is None or len(array) <= _MOST_VALUES:
        return str(array.tolist())
    return f"{str(array[:_MOST_VALUES].tolist())[:-1]}, ...] ({len(array):,} values)"
