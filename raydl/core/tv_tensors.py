"""torchvision's typed tensors, which say what they are. Nothing here imports torchvision."""

import functools
import sys
from typing import Any

import numpy as np

LABELS = ("BoundingBoxes", "Mask", "KeyPoints")
# torchvision counts a keypoint from the middle of the first pixel, and raydl from its corner.
HALF_A_PIXEL = 0.5
_KINDS = (*LABELS, "Image", "Video")


@functools.lru_cache(256)  # No class can be a typed tensor's before torchvision is imported.
def kind_of_class(cls: type) -> str | None:
    module = sys.modules.get("torchvision.tv_tensors")
    if module is None or not issubclass(cls, module.TVTensor):
        return None
    return next((name for name in _KINDS if issubclass(cls, getattr(module, name, ()))), None)


def kind_of(value: object) -> str | None:
    """The name of torchvision's class, or `None` for any other value."""
    cls: type = type(value)
    return kind_of_class(cls)


def canvas_of(value: Any) -> tuple[int, int] | None:
    """The height and width of the image that a typed label says it belongs to."""
    kind = kind_of(value)
    if kind not in LABELS:
        return None
    height, width = value.shape[-2:] if kind == "Mask" else value.canvas_size
    return int(height), int(width)


def like(model: Any, values: np.ndarray, canvas: tuple[int, int] | None = None) -> Any:
    """Gives `values` the type and the format of `model`, if that is a typed tensor."""
    if kind_of(model) is None:
        return values
    import torch

    typed: Any = torch.from_numpy(np.array(values)).as_subclass(type(model))
    vars(typed).update(vars(model))
    if canvas and hasattr(model, "canvas_size"):
        typed.canvas_size = canvas
    return typed
