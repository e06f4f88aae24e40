"""Draws the manual's pictures again: `python -m docs.images.draw`."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import raydl
from examples import detection, scenes, shapes
from raydl import sources
from raydl import transforms as T
from raydl.display.colours import colour
from raydl.display.lettering import lettered

HERE = Path(__file__).resolve().parent
CELL = 24


def tutorial_names() -> dict[str, Any]:
    """Run the tutorial up to where it needs Ray, on the photos that it describes."""
    photos = shapes.draw_folder(Path("photos"), 40)
    for rare in ("ring", "triangle"):
        for file in (photos / rare).glob("00[1-3]?.jpg"):
            file.unlink()
    text, _, _ = (HERE.parent / "tutorial.md").read_text().partition("import ray.train")
    names: dict[str, Any] = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def plan_picture(plan: raydl.Plan, photos: sources.Source) -> Image.Image:
    """The squares and colours that a notebook shows as HTML."""
    picture = Image.new("RGB", (CELL * (len(plan[0]) + 8), CELL * (len(plan) + 1)), "white")
    pen = ImageDraw.Draw(picture)

    def square(column: int, row: int, label: int) -> None:
        left, top = CELL * column, CELL * row + CELL // 2
        pen.rectangle([left, top, left + CELL - 4, top + CELL - 4], colour(label))

    def write(column: float, row: int, text: str) -> None:
        pen.text((CELL * column, CELL * row + CELL // 2 + 2), fill="black", **lettered(text))

    for step, indices in enumerate(plan):
        write(0.75, step, f"step {step}")
        for column, label in enumerate(photos.labels[indices].tolist(), 3):
            square(column, step, label)
    for label, name in enumerate(photos.classes):
        square(len(plan[0]) + 4, label, label)
        write(len(plan[0]) + 5, label, name)
    return picture


def detection_picture() -> Image.Image:
    """The first row of a grid of four by four, from scenes with only a few objects."""
    coco = sources.Coco(*scenes.draw_coco(Path("coco"), 120, (320, 240)), masks=True)
    clear = coco.subset([n for n in range(len(coco)) if 2 <= len(coco[n]["boxes"]) <= 4])
    steps = [detection.DECODE, T.RandomResizedCrop(224, scale=(0.7, 1)), *detection.FINISH]
    grid = detection.make_loader(clear, steps).show(16)
    return grid.crop((0, 0, grid.width, grid.height // 4 + 4))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        names = tutorial_names()
        pictures = {
            "samples": Image.open("samples.png"),
            "plan-shuffled": plan_picture(names["shuffled"].plan(), names["photos"]),
            "plan-balanced": plan_picture(names["loader"].plan(), names["photos"]),
            "detection": detection_picture(),
        }
        for name, picture in pictures.items():
            small = picture.quantize(256, Image.Quantize.FASTOCTREE)
            small.save(HERE / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
