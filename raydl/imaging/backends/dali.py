"""Runs batches through DALI pipelines that raydl feeds by hand."""

import itertools
import traceback
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode

from raydl.imaging.backends.base import MOST_A_RUN
from raydl.imaging.encoded import Encoded, decode_with_pillow
from raydl.imaging.jpeg import damage
from raydl.imaging.lazy_image import Pixels
from raydl.imaging.ops import Crop, Custom, DaliFunction

COLOUR_SPACES = {"RGB": types.RGB, "BGR": types.BGR, "L": types.GRAY}
TensorList = Any  # DALI has a class for each device, and no common base.
Inputs = dict[str, np.ndarray | list[np.ndarray]]  # A batch for each `external_source`.


class FedPipeline:
    """Runs a DALI graph with one output, whose inputs are named `external_source` nodes."""

    def __init__(
        self,
        define: Callable[[], DataNode],
        gpu: int | None = None,
        threads: int = 1,
        batch_size: int = MOST_A_RUN,
        priming: Callable[[], Inputs] | None = None,
    ) -> None:
        """`priming` gives the inputs of a run that comes before all others."""
        self._define = define
        self._priming = priming
        self._options = {"batch_size": batch_size, "num_threads": threads, "device_id": gpu}
        self._pipeline: Pipeline | None = None

    def run(self, inputs: Inputs) -> TensorList:
        """The output is valid until the next run."""
        try:
            return self._run(inputs)
        except Exception as error:
            # The error lives on as a bad sample's cause, and would keep the pipeline's threads.
            traceback.clear_frames(error.__traceback__)
            raise

    def _run(self, inputs: Inputs) -> TensorList:
        # One bad image spoils a pipeline for good, so it is kept only after a good run.
        pipeline = self._pipeline or self._build()
        self._pipeline = None
        (output,) = pipeline.run(**inputs)
        self._pipeline = pipeline
        return output

    def _build(self) -> Pipeline:
        pipeline = Pipeline(**self._options, prefetch_queue_depth=1)
        with pipeline:
            pipeline.set_outputs(self._define())
        pipeline.build()
        if self._priming:
            pipeline.run(**self._priming())
        return pipeline


class CustomOperators:
    """Keeps a pipeline for each `T.Dali` step. Pixels come from the host and go back to it."""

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


def _with_pixels(define: DaliFunction, device: str) -> DataNode:
    return define(fn.external_source(name="pixels", layout="HWC", device=device))


def decode_regions(mode: str, **options: object) -> DataNode:
    """Returns the node that decodes just a window of each JPEG. `region_inputs` feeds it."""
    return fn.decoders.image_slice(_jpegs(), **_window(), **_decoding(mode), **options)


def decode_16_bits(file: Encoded, mode: str) -> np.ndarray:
    """Decodes the whole image. Pillow would drop the low bits of colour images."""

    def define() -> DataNode:
        return fn.decoders.image(_jpegs(), dtype=types.UINT16, **_decoding(mode))

    damage.require_intact(file.data)
    try:
        return np.array(FedPipeline(define).run({"jpeg": [np.frombuffer(file.data, np.uint8)]})[0])
    except RuntimeError:  # Pillow has the last word on whether a file is bad.
        return decode_with_pillow(file, mode, Crop(0, 0, *file.size))


def _jpegs() -> DataNode:
    return fn.external_source(name="jpeg", dtype=types.UINT8, no_copy=True)


def _window() -> dict[str, object]:
    return {
        "start": fn.external_source(name="corner", dtype=types.INT32),
        "shape": fn.external_source(name="extent", dtype=types.INT32),
        "axis_names": "HW",
    }


def _decoding(mode: str) -> dict[str, object]:
    # EXIF turns are operations like any other.
    return {"output_type": COLOUR_SPACES[mode], "adjust_orientation": False}


def region_inputs(jpegs: list[bytes], windows: list[Crop]) -> Inputs:
    return {
        "jpeg": [np.frombuffer(data, np.uint8) for data in jpegs],
        "corner": np.array([(window.top, window.left) for window in windows], np.int32),
        "extent": np.array([(window.height, window.width) for window in windows], np.int32),
    }
