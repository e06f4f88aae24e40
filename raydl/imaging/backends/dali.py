"""Runs batches through DALI pipelines that raydl feeds by hand."""

import itertools
import traceback
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from raydl.imaging.backends.base import MOST_A_RUN
from raydl.imaging.encoded import Encoded, decode_with_pillow
from raydl.imaging.jpeg import damage
from raydl.imaging.lazy_image import Pixels
from raydl.imaging.ops import Crop, Custom

COLOUR_SPACES = {"RGB": types.RGB, "BGR": types.BGR, "L": types.GRAY}
TensorList = Any


class FedPipeline:
    """A DALI graph with one output, whose inputs are named `external_source` nodes."""

    def __init__(
        self,
        define: Callable[[], Any],
        gpu: int | None = None,
        threads: int = 1,
        batch_size: int = MOST_A_RUN,
        priming: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        """`priming` gives the inputs of a run that comes before all others."""
        self._define, self._priming = define, priming
        self._options = {"batch_size": batch_size, "num_threads": threads, "device_id": gpu}
        self._pipeline: Any = None

    def run(self, inputs: dict[str, Any]) -> TensorList:
        """The output is valid until the next run."""
        try:
            return self._run(inputs)
        except Exception as error:
            # The error lives on as a bad sample's cause, and would keep the pipeline's threads.
            traceback.clear_frames(error.__traceback__)
            raise

    def _run(self, inputs: dict[str, Any]) -> TensorList:
        # One bad image spoils a pipeline for good, so it is kept only after a good run.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        (output,) = pipeline.run(**inputs)
        self._pipeline = pipeline
        return output

    def _build(self) -> Any:
        pipeline = Pipeline(**self._options, prefetch_queue_depth=1)
        with pipeline:
            pipeline.set_outputs(self._define())
        pipeline.build()
        if self._priming:
            pipeline.run(**self._priming())
        return pipeline


class CustomOperators:
    """A pipeline for each `T.Dali` step, from pixels on the host to pixels on the host."""

    def __init__(self, gpu: int | None = None) -> None:
        self._gpu = gpu
        self._pipelines: dict[Hashable, FedPipeline] = {}

    def run(self, op: Custom, images: list[Pixels]) -> list[Pixels]:
        arrays = [np.ascontiguousarray(each.chw().transpose(1, 2, 0)) for each in images]
        results: list[Pixels] = []
        for kind, alike in itertools.groupby(arrays, lambda each: (each.dtype, each.shape[2])):
            if (name := (op.define, kind)) not in self._pipelines:
                define = partial(_with_pixels, op.define, "cpu" if self._gpu is None else "gpu")
                self._pipelines[name] = FedPipeline(define, self._gpu, batch_size=2 * MOST_A_RUN)
            output = self._pipelines[name].run({"pixels": list(alike)}).as_cpu()
            results += [Pixels(np.array(output[number])) for number in range(len(output))]
        return results


def _with_pixels(define: Callable[[Any], Any], device: str) -> Any:
    return define(fn.external_source(name="pixels", layout="HWC", device=device))


def decode_regions(mode: str, **options: object) -> Any:
    """The node that decodes just a window of each JPEG. `region_inputs` feeds it."""
    return fn.decoders.image_slice(_jpegs(), **_window(), **_decoding(mode), **options)


def decode_16_bits(file: Encoded, mode: str) -> np.ndarray:
    """The whole image. Pillow would drop the low bits of colour images."""

    def define() -> Any:
        return fn.decoders.image(_jpegs(), dtype=types.UINT16, **_decoding(mode))

    damage.require_sound(file.data)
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
