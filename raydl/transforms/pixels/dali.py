"""Runs batches through DALI pipelines that raydl feeds by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from raydl.transforms.pixels.renderer import MOST_A_RUN

COLOUR_SPACES = {"RGB": types.RGB, "BGR": types.BGR, "L": types.GRAY}


class FedPipeline:
    """A DALI graph with one output, whose inputs are named `external_source` nodes."""

    def __init__(self, define: Callable[[], Any], gpu: int | None = None, threads: int = 1) -> None:
        self._define = define
        self._gpu, self._threads = gpu, threads
        self._pipeline: Any = None

    def run(self, inputs: dict[str, Any]) -> Any:
        """The output `TensorList`, valid until the next run."""
        # One bad image spoils a pipeline for good, so it is kept only after a good run.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        (output,) = pipeline.run(**inputs)
        self._pipeline = pipeline
        return output

    def _build(self) -> Any:
        pipeline = Pipeline(
            batch_size=MOST_A_RUN,
            num_threads=self._threads,
            device_id=self._gpu,
            prefetch_queue_depth=1,
        )
        with pipeline:
            pipeline.set_outputs(self._define())
        pipeline.build()
        return pipeline


def decode_regions(mode: str, device: str = "cpu") -> Any:
    """The node that decodes a window of each JPEG. `region_inputs` feeds it."""
    gpu_options = {"affine": False, "jpeg_fancy_upsampling": True} if device == "gpu" else {}
    return fn.decoders.image_slice(
        fn.external_source(name="jpeg", dtype=types.UINT8, no_copy=True),
        start=fn.external_source(name="corner", dtype=types.INT32),
        shape=fn.external_source(name="extent", dtype=types.INT32),
        axis_names="HW",
        output_type=COLOUR_SPACES[mode],
        adjust_orientation=False,  # EXIF turns are operations like any other.
        device="mixed" if device == "gpu" else "cpu",
        **gpu_options,
    )


def region_inputs(jpegs: list[bytes], windows: list[Any]) -> dict[str, Any]:
    return {
        "jpeg": [np.frombuffer(data, np.uint8) for data in jpegs],
        "corner": np.array([(window.top, window.left) for window in windows], np.int32),
        "extent": np.array([(window.height, window.width) for window in windows], np.int32),
    }
