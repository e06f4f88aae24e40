"""The formats of boxes and keypoints, and the signs that numbers are not in the stated one."""

import numpy as np

from raydl.imaging.ops import Size

NORMALIZED = "normalized_"  # Such a format counts in shares of the image's width and height.
BOX_ORDERS = ("xyxy", "xywh", "cxcywh", "yxyx")
BOX_FORMATS = (*BOX_ORDERS, *(NORMALIZED + order for order in BOX_ORDERS))
KEYPOINT_FORMATS = ("xy", NORMALIZED + "xy")
_ROUNDING = 0.01  # Exporters leave normalized values a little outside of 0 to 1.
_FAR_OUTSIDE = 2  # No normalized label lies this many image widths from the corner.


def is_normalized(format: str) -> bool:
    return format.startswith(NORMALIZED)


def order_of(format: str) -> str:
    return format.removeprefix(NORMALIZED)


def to_corners(boxes: np.ndarray, format: str, size: Size) -> np.ndarray:
    """Converts boxes to (left, top, right, bottom) in pixels."""
    order = order_of(format)
    if order == "yxyx":
        boxes = boxes[..., [1, 0, 3, 2]]
    if is_normalized(format):
        boxes = boxes * (size[::-1] * 2)
    if order in ("xyxy", "yxyx"):
        return boxes
    start, extent = np.split(boxes, 2, axis=-1)
    if order == "cxcywh":
        start = start - extent / 2
    return np.concatenate([start, start + extent], axis=-1)


def from_corners(corners: np.ndarray, format: str, size: Size) -> np.ndarray:
    order = order_of(format)
    if is_normalized(format):
        corners = corners / (size[::-1] * 2)
    if order == "xyxy":
        return corners
    if order == "yxyx":
        return corners[..., [1, 0, 3, 2]]
    start, end = np.split(corners, 2, axis=-1)
    anchor = start if order == "xywh" else (start + end) / 2
    return np.concatenate([anchor, end - start], axis=-1)


def look_normalized(values: np.ndarray) -> bool:
    """Padding of 0 or -1 and the placeholder box (0, 0, 1, 1) have no fraction, so they do not."""
    has_fraction = ((values > 0) & (values < 1)).any()
    return bool(has_fraction and not (np.abs(values) > 1 + _ROUNDING).any())


def look_like_pixels(values: np.ndarray) -> bool:
    """Each box or point is a row. One that lies far outside, among ordinary ones, is no sign."""
    largest = values.max(axis=-1, initial=0)
    real = largest[largest > 0]
    return bool(real.size and (real > _FAR_OUTSIDE).all())


def contradiction(what: str, values: np.ndarray, format: str, argument: str) -> str | None:
    """Says why the values cannot be in this format, if they cannot."""
    if is_normalized(format):
        if not look_like_pixels(values):
            return None
        return (
            f"the {what} are declared as {format!r}, but reach {np.nanmax(values):g}. If they "
            f"are in pixels, pass {argument}={order_of(format)!r}."
        )
    if not look_normalized(values):
        return None
    return (
        f"the {what} are declared as pixels, but all lie between 0 and 1. If they are shares of "
        f"the image's size, pass {argument}={NORMALIZED + format!r}."
    )
