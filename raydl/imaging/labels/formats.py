"""Converts between the formats of boxes, and notices numbers that are not in the stated format."""

import numpy as np

from raydl.imaging.ops import Size

NORMALIZED = "normalized_"  # Such a format counts in shares of the image's width and height.
BOX_ORDERS = ("xyxy", "xywh", "cxcywh", "yxyx")
BOX_FORMATS = (*BOX_ORDERS, *(NORMALIZED + order for order in BOX_ORDERS))
KEYPOINT_FORMATS = ("xy", NORMALIZED + "xy")
_SWAP_X_AND_Y = [1, 0, 3, 2]
_ROUNDING = 0.01  # Exporters leave normalized values a little outside of 0 to 1.
_FAR_OUTSIDE = 2  # No normalized label lies this many image widths from the corner.


def is_normalized(format: str) -> bool:
    return format.startswith(NORMALIZED)


def order_of(format: str) -> str:
    """Returns a format without its units, such as "xywh" for "normalized_xywh"."""
    return format.removeprefix(NORMALIZED)


def corner_limits(size: Size) -> tuple[int, int, int, int]:
    """Returns the largest left, top, right and bottom that a box can have in an image."""
    height, width = size
    return width, height, width, height


def to_corners(boxes: np.ndarray, format: str, size: Size) -> np.ndarray:
    """Converts boxes to (left, top, right, bottom) in pixels."""
    order = order_of(format)
    if order == "yxyx":
        boxes = boxes[..., _SWAP_X_AND_Y]
    if is_normalized(format):
        boxes = boxes * corner_limits(size)
    if order in ("xyxy", "yxyx"):
        return boxes
    start, extent = np.split(boxes, 2, axis=-1)
    if order == "cxcywh":
        start = start - extent / 2
    return np.concatenate([start, start + extent], axis=-1)


def from_corners(corners: np.ndarray, format: str, size: Size) -> np.ndarray:
    """Converts (left, top, right, bottom) in pixels to a format."""
    order = order_of(format)
    if is_normalized(format):
        corners = corners / corner_limits(size)
    if order == "xyxy":
        return corners
    if order == "yxyx":
        return corners[..., _SWAP_X_AND_Y]
    start, end = np.split(corners, 2, axis=-1)
    if order == "xywh":
        return np.concatenate([start, end - start], axis=-1)
    return np.concatenate([(start + end) / 2, end - start], axis=-1)


def contradicts(values: np.ndarray, format: str) -> bool:
    """Returns whether boxes or points are plainly in other units than the format states."""
    if is_normalized(format):
        return _look_like_pixels(values)
    return _look_normalized(values)


def describe_contradiction(what: str, values: np.ndarray, format: str, argument: str) -> str:
    if is_normalized(format):
        return (
            f"the {what} are declared as {format!r}, but reach {np.nanmax(values):g}. If they "
            f"are in pixels, pass {argument}={order_of(format)!r}."
        )
    return (
        f"the {what} are declared as pixels, but all lie between 0 and 1. If they are shares of "
        f"the image's size, pass {argument}={NORMALIZED + format!r}."
    )


def _look_normalized(values: np.ndarray) -> bool:
    # Padding of 0 or -1 and the placeholder box (0, 0, 1, 1) have no fraction, so they pass.
    has_fraction = ((values > 0) & (values < 1)).any()
    return bool(has_fraction and not (np.abs(values) > 1 + _ROUNDING).any())


def _look_like_pixels(values: np.ndarray) -> bool:
    # One box or point that lies far outside, among ordinary ones, is no sign.
    largest = values.max(axis=-1, initial=0)
    without_padding = largest[largest > 0]
    return bool(without_padding.size and (without_padding > _FAR_OUTSIDE).all())
