"""A labelled grid of transformed samples."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from raydl.batching.targets import ToNumpy
from raydl.display.colours import colour
from raydl.display.lettering import lettered
from raydl.display.scene import Overlay
from raydl.display.sketch import Panel, Sketch
from raydl.errors import ArgumentError
from raydl.runtime.consumer import Consumer
from raydl.runtime.delivery import Delivery
from raydl.runtime.replay import Replay, in_this_process
from raydl.runtime.spec import ShardSpec
from raydl.storage import handles

_SIDE, _CAPTION, _GAP, _MOST_COLUMNS = 224, 20, 6, 6
_HEAT = (255, 0, 255)  # Few photos have magenta in them.


_Sample = tuple[int | None, tuple[Panel, ...]]  # Its index, and its images.


def _sketching(spec: ShardSpec, count: int) -> ShardSpec:
    part = spec.rank.part
    if spec.order.has_indices:  # Only the head of a large batch is needed.
        first = spec.order.sampling().page(0, 0, 1, part.last_batch == "drop").batches
        rows = len(first[0].indices) if first else 0
        part = replace(part, count=max(rows // count, 1), slicing="contiguous")
    return in_this_process(replace(spec, rank=replace(spec.rank, part=part)), [Sketch()])


def draw(spec: ShardSpec, count: int, classes: Sequence[str]) -> Image.Image:
    """Draws the first samples of a run."""
    unopened = handles.left_unopened(spec.pipeline.user_objects())
    with unopened, contextlib.closing(Consumer(_sketching(spec, count))) as consumer:
        samples = list(itertools.islice(_samples(consumer), count))
    return _grid(samples, classes)


def draw_step(replay: Replay, positions: Sequence[int], classes: Sequence[str]) -> Image.Image:
    delivery = replay.samples([Sketch()])
    return _grid(_valid_samples(delivery, positions, replay.has_indices), classes)


def _grid(samples: list[_Sample], classes: Sequence[str]) -> Image.Image:
    if not samples:
        raise ArgumentError("There is no sample to show.")
    tiles = [
        (_tile(panel, classes), _caption(panel, index, classes))
        for index, own in samples
        for panel in own
    ]
    views = len(samples[0][1])
    columns = views * max(min(math.ceil(math.sqrt(len(samples))), _MOST_COLUMNS // views), 1)
    width = _SIDE + _GAP
    height = max(tile.height for tile, _ in tiles) + _CAPTION + _GAP
    size = (columns * width + _GAP, -(-len(tiles) // columns) * height + _GAP)
    grid = Image.new("RGB", size, "white")
    for number, (tile, caption) in enumerate(tiles):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        strip = Image.new("RGB", (_SIDE, _CAPTION), "white")  # It cuts a long caption short.
        ImageDraw.Draw(strip).text((0, 2), fill="black", **lettered(caption))
        grid.paste(strip, (left, top))
        grid.paste(tile, (left, top + _CAPTION))
    return grid


def _samples(consumer: Consumer) -> Iterator[_Sample]:
    has_indices = consumer.spec.order.has_indices
    for delivery in consumer.one_pass(ToNumpy(), lambda delivery: delivery):
        yield from _valid_samples(delivery, range(len(delivery.valid)), has_indices)


def _valid_samples(delivery: Delivery, rows: Sequence[int], has_indices: bool) -> list[_Sample]:
    indices = delivery.rows.indices if has_indices else [None] * len(delivery.valid)
    return [(indices[row], delivery.batch[row]) for row in rows if delivery.valid[row]]


def _caption(panel: Panel, index: int | None, classes: Sequence[str]) -> str:
    name = _name(panel.label, classes)
    parts = (None if index is None else f"#{index}", panel.view, name)
    return "  ".join(" ".join(str(part).split()) for part in parts if part not in (None, ""))


def _name(label: object, classes: Sequence[str]) -> object:
    return classes[label] if type(label) is int and 0 <= label < len(classes) else label


def _tile(panel: Panel, classes: Sequence[str]) -> Image.Image:
    pixels = _as_it_looks(panel)
    for masks in map(np.asarray, panel.masks):
        regions = masks > 0 if masks.ndim == 3 else [masks == v for v in np.unique(masks) if v]
        for number, region in enumerate(regions):
            pixels[region] = 0.55 * pixels[region] + 0.45 * np.array(
                ImageColor.getrgb(colour(number))
            )
    pixels = _with_heat(pixels, panel.overlay)
    scale = _SIDE / max(pixels.shape[:2])
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    filter = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR
    tile = Image.fromarray(pixels).resize(size, filter)

    pen = ImageDraw.Draw(tile)
    for number, box in enumerate(np.sort(panel.boxes.reshape(-1, 2, 2), axis=1) * scale):
        pen.rectangle(box.ravel().tolist(), outline=colour(number), width=2)
        for label in panel.box_labels[number : number + 1]:
            text = lettered(str(_name(label, classes)))
            pen.text(box[0] + 3, fill="white", stroke_width=1, stroke_fill="black", **text)
    for number, line in zip(panel.overlay.numbers, panel.overlay.lines * scale, strict=True):
        pen.line(line.ravel().tolist(), colour(number))
    for point in panel.points * scale:
        pen.circle(point.tolist(), 2.5, "yellow", "black")
    return tile


def _with_heat(pixels: np.ndarray, overlay: Overlay) -> np.ndarray:
    if not overlay.heat.size:
        return pixels
    rows, columns = (
        ((np.arange(side) + 0.5) / overlay.stride).astype(int) for side in pixels.shape[:2]
    )
    share = overlay.heat.take(rows, 0, mode="clip").take(columns, 1, mode="clip")[..., None] ** 0.5
    return (pixels * (1 - share) + np.multiply(_HEAT, share)).astype(np.uint8)


def _as_it_looks(panel: Panel) -> np.ndarray:
    """RGB bytes, with any normalization undone."""
    pixels: Any = np.asarray(panel.image).transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        gain, bias = panel.scaling
        pixels = np.nan_to_num((pixels - bias) / gain)
        if gain.max() > 0.5:  # They did not come from bytes, or a `Map` has had them since.
            low, high = min(pixels.min(), 0), max(pixels.max(), 1)
            pixels = (pixels - low) / (high - low) * 255
    pixels = pixels[
        ..., [0, 0, 0] if pixels.shape[2] < 3 else [2, 1, 0] if panel.is_bgr else [0, 1, 2]
    ]
    return np.ascontiguousarray(pixels.round().clip(0, 255), np.uint8)
