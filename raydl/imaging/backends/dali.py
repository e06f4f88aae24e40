"""Runs batches through DALI pipelines that raydl feeds by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from raydl.imaging.backends.base import MOST_A_RUN
from raydl.imaging.encoded import Encoded, decode_with_pillow
from raydl.imaging.ops import Crop

COLOUR_SPACES = {"RGB": types.RGB, "BGR": types.BGR, "L": types.GRAY}
_ON_A_GPU = {
    "device": "mixed",
    "affine": False,  # Or the decoders of several readers would all pin the same cores.
    "jpeg_fancy_upsampling": True,  # As on the CPU.
    # The hardware decoder's pixels differ, and which images it gets depends on their neighbours.
    "hw_decoder_load": 0.0,
    # Each order of ColorJitter's steps is a pipeline, and each would set this memory aside.
    "device_memory_padding": 0,
    "host_memory_padding": 0,
}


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


def decode_regions(mode: str) -> Any:
    """The node that decodes just a window of each JPEG, on the CPU. `region_inputs` feeds it."""
    return fn.decoders.image_slice(_jpegs(), **_window(), **_decoding(mode))


def decode_and_cut(mode: str, device: str) -> Any:
    """The same from the whole image. Asked for a region, nvJPEG 12 leaves the job to the CPU."""
    options = _ON_A_GPU if device == "gpu" else {}
    return fn.slice(fn.decoders.image(_jpegs(), **_decoding(mode), **options), **_window())


def decode_16_bits(file: Encoded, mode: str) -> np.ndarray:
    """The whole image. Pillow would drop the low bits of colour images."""

    def define() -> Any:
        return fn.decoders.image(_jpegs(), dtype=types.UINT16, **_decoding(mode))

    try:
        return np.array(FedPipeline(define).run({"jpeg": [np.frombuffer(file.data, np.uint8)]})[0])
    except RuntimeError:  # Pillow has the last word on whether a file is bad.
        return decode_with_pillow(file, mode, Crop(0, 0, *file.size))


def _jpegs() -> Any:
    return fn.external_source(name="jpeg", dtype=types.UINT8, no_copy=True)


def _window() -> dict[str, Any]:
    return {
        "start": fn.external_source(name="corner", dtype=types.INT32),
        "shape": fn.external_source(name="extent", dtype=types.INT32),
        "axis_names": "HW",
    }


def _decoding(mode: str) -> dict[str, Any]:
    # EXIF turns are operations like any other.
    return {"output_type": COLOUR_SPACES[mode], "adjust_orientation": False}


def region_inputs(jpegs: list[bytes], windows: list[Any]) -> dict[str, Any]:
    return {
        "jpeg": [np.frombuffer(data, np.uint8) for data in jpegs],
        "corner": np.array([(window.top, window.left) for window in windows], np.int32),
        "extent": np.array([(window.height, window.width) for window in windows], np.int32),
    }
