"""Save a labelled grid of samples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from raydl.cli.detect import open_data
from raydl.cli.target import Target
from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.loader import Loader


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("grid.png"), help="grid.png")
    parser.add_argument("-n", "--count", type=int, default=16, help="of samples; 16")
    parser.add_argument("--seed", type=int, default=0, help="chooses other samples")


def run(options: Namespace) -> dict[str, Any]:
    found = open_data(Target.of(options))
    if not (found.image_fields or found.video_fields or found.cameras):
        raise ArgumentError(
            f"There are no images or videos in {found.listings[0]}. Try `raydl inspect`."
        )
    require_an_image_name(options.output)
    loader = Loader(
        found.source,
        global_batch_size=arguments.integer("--count", options.count, 1),
        transform=found.decoding(max_side=1024)[0],
        seed=options.seed,
        on_error="replace",
        max_error_rate=1,
    )
    grid = loader.show(options.count)
    grid.save(options.output)
    return {"output": str(options.output), "width": grid.width, "height": grid.height}


def require_an_image_name(path: Path) -> None:
    from PIL import Image

    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise ArgumentError(f"{path} is not the name of an image, such as grid.png.")


def as_text(result: dict[str, Any]) -> str:
    return f"Saved {result['output']}."
