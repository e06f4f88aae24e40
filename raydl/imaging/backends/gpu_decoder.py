"""A GPU reader's one DALI pipeline. It decodes a region of each JPEG, resizes it and flips it."""

import io
from functools import cache, partial

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode
from PIL import Image

from raydl.imaging import ops
from raydl.imaging.backends import dali
from raydl.imaging.fusion import Frame

IMAGES_A_RUN = 128
_PRIMING_SIDE = 512
PIXELS_A_RUN = IMAGES_A_RUN * _PRIMING_SIDE**2
_FILTERS = {
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
}
_ON_A_GPU = {
    "device": "mixed",
    # With any smaller share, which decoder an image gets would depend on its slot in the batch.
    "hw_decoder_load": 1.0,
    "jpeg_fancy_upsampling": False,  # With it, nvJPEG decodes no regions.
    "affine": False,  # Or the decoders of several readers would all pin the same cores.
    # Set aside at the start, since growing in mid-run would make the whole GPU wait.
    "device_memory_padding": 16 << 20,
    "host_memory_padding": 8 << 20,
    "preallocate_width_hint": 2 * _PRIMING_SIDE,
    "preallocate_height_hint": 2 * _PRIMING_SIDE,
}


def can_resize(op: ops.Resize) -> bool:
    """Antialiasing is fixed for a pipeline, and DALI picks other nearest pixels than torch."""
    return op.antialias and op.filter in _FILTERS


def define(on_gpu: bool) -> DataNode:
    image = dali.decode_regions("RGB", **(_ON_A_GPU if on_gpu else {}))
    fed = {name: fn.external_source(name=name) for name in ("size", "roi_start", "roi_end")}
    filter = fn.cast(fn.external_source(name="filter"), dtype=types.DALIDataType.INTERP_TYPE)
    image = fn.resize(image, interp_type=filter, antialias=True, **fed)
    flips = {name: fn.external_source(name=name) for name in ("horizontal", "vertical")}
    return fn.transpose(fn.flip(image, **flips), perm=[2, 0, 1])


def inputs(jpegs: list[bytes], frames: list[Frame]) -> dali.Inputs:
    """Returns a run's inputs, for frames that are not transposed and that DALI can resize."""
    regions = [frame.needed() for frame in frames]
    rows = np.array(list(map(_sampling, frames, regions)), np.float32)
    filters = [_FILTERS[f.resize.filter] if f.resize else types.INTERP_NN for f in frames]
    return {
        **dali.region_inputs(jpegs, regions),
        "size": rows[:, :2].copy(),
        "roi_start": rows[:, 2:4].copy(),
        "roi_end": rows[:, 4:].copy(),
        "filter": np.array(list(map(int, filters)), np.int32),
        "horizontal": np.array([frame.horizontal for frame in frames], np.int32),
        "vertical": np.array([frame.vertical for frame in frames], np.int32),
    }


def pipeline(gpu: int | None, threads: int) -> dali.FedPipeline:
    """Without a GPU's number, the same graph runs on DALI's CPU operators."""
    on_gpu = gpu is not None
    priming = _full_run if on_gpu else None
    return dali.FedPipeline(partial(define, on_gpu), gpu, threads, IMAGES_A_RUN, priming)


@cache
def _full_run() -> dali.Inputs:
    """The first run fixes how many images the hardware decoder takes, and allocates the buffers."""
    file = io.BytesIO()
    size = (_PRIMING_SIDE, _PRIMING_SIDE)
    Image.new("RGB", size).save(file, "JPEG")
    return inputs([file.getvalue()] * IMAGES_A_RUN, [Frame.whole(size)] * IMAGES_A_RUN)


def _sampling(frame: Frame, region: ops.Crop) -> tuple[float, ...]:
    """Returns the result's size, and the corners of what it shows within the decoded region."""
    window = frame.window
    resize = frame.resize
    trim = frame.trim
    if not (resize and trim):
        return *frame.size, 0, 0, *frame.size
    down = window.height / resize.height
    across = window.width / resize.width
    top = window.top - region.top + trim.top * down
    left = window.left - region.left + trim.left * across
    return *frame.size, top, left, top + trim.height * down, left + trim.width * across
