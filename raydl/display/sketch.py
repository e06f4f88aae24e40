"""The last step of `show()`: a transformed sample becomes panels that can be drawn."""

from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.display import scene
from raydl.display.scene import Overlay
from raydl.errors import ArgumentError
from raydl.imaging import clips, ops
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind
from raydl.imaging.labels.bound_field import BoundField, PerBoxValues
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.masks import Masks
from raydl.imaging.lazy_image import LazyImage, image_kind
from raydl.imaging.stacked import is_stacked, unstacked
from raydl.media.framing import is_video
from raydl.transforms.base import BuiltInTransform
from raydl.transforms.decode import Decode
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.internal.chain import Chain

_LABELS = ("label", "cls", "class", "target", "caption", "txt", "text", "task", "1")
_FRAMES_SHOWN = 4
_SMALLEST_SIDE = 8  # An array with a shorter side is hardly an image.


class Panel(NamedTuple):
    """A tuple, so that the images within it are rendered like those of any sample."""

    image: Any  # CHW, once rendered.
    view: str
    label: Any
    is_bgr: bool
    scaling: np.ndarray  # The gain and the bias that were applied to each channel.
    boxes: np.ndarray
    box_labels: np.ndarray
    points: np.ndarray
    masks: tuple[Any, ...]
    overlay: Overlay = scene.NOTHING


class Sketch(BuiltInTransform):
    def _check(self, fields: Schema) -> Schema:
        return fields

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        sample = unbound.with_class_numbers(sample)
        if not any(isinstance(leaf, LazyImage) for _, leaf in tree.leaves(sample)):
            sample = _with_lazy_images(sample)
        with_labels = attempt(auto_bind, sample, None)
        if not isinstance(
            with_labels, Failure
        ):  # Otherwise the image is shown without such labels.
            sample = with_labels
        leaves = {tree.dotted(path): leaf for path, leaf in tree.leaves(sample)}
        images = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, LazyImage)}
        drawing = scene.Drawing(sample)
        from_above = drawing.from_above()
        if not (images or from_above):
            raise ArgumentError(f"show() finds no image among {arguments.listed(leaves, 40)}.")
        label = _label({name: leaf for name, leaf in leaves.items() if name not in images})
        bound = [leaf for leaf in leaves.values() if isinstance(leaf, BoundField)]
        panels = []
        for name, image in images.items():
            view = name if len(images) > 1 else ""
            if not image.is_clip:
                panel = _panel(image, view, label, bound)
                panels.append(panel._replace(overlay=drawing.over(image)))
                continue
            last = len(image.origin) - 1
            for frame in (
                np.unique(np.linspace(0, last, _FRAMES_SHOWN).round()).astype(int).tolist()
            ):
                own = _of_frame(leaves, frame)
                panel = _panel(clips.still(image, frame), f"{view} t={frame}".strip(), label, own)
                panels.append(panel._replace(overlay=drawing.over(image, frame)))
        if from_above:
            ground, overlay = from_above
            panels.append(_panel(ground, "from above", label, [])._replace(overlay=overlay))
        return tuple(panels)


def _of_frame(leaves: dict[str, Any], frame: int) -> list[BoundField]:
    bound = ((name, leaf) for name, leaf in leaves.items() if isinstance(leaf, BoundField))
    return [leaf for name, leaf in bound if not leaf.is_entry or name.endswith(f".{frame}")]


def _panel(image: LazyImage, view: str, label: object, bound: list[BoundField]) -> Panel:
    def values(kind: type) -> list[Any]:
        return [f.value for f in bound if type(f) is kind and f.image_id == image.image_id]

    levels = ops.Levels((1.0,) * image.kind.channels, (0.0,) * image.kind.channels)
    for op in image.recorded:
        if isinstance(op, ops.Levels):
            levels = levels.then(op)
    per_box = (np.asarray(value, object) for value in values(PerBoxValues))
    points = list(map(_labelled, values(Keypoints)))
    return Panel(
        image,
        view,
        label,
        image.origin_mode == "BGR",
        np.array([levels.gain, levels.bias]),
        np.reshape(values(Boxes), (-1, 4)),
        next((each for each in per_box if each.ndim == 1), np.empty(0)),
        np.concatenate(points or [np.empty((0, 2))]),
        tuple(values(Masks)),
    )


def _labelled(points: np.ndarray) -> np.ndarray:
    """As (x, y), without those whose third column is COCO's visibility 0."""
    points = points.reshape(-1, points.shape[-1])
    has_visibility = points.shape[1] == 3 and np.isin(points[:, 2], (0, 1, 2)).all()
    return points[points[:, 2] > 0, :2] if has_visibility else points[:, :2]


def _with_lazy_images(sample: Sample) -> Sample:
    def as_images(path: tree.Path, leaf: Any) -> Any:
        if is_stacked(leaf):
            return tree.map_leaves(unstacked(leaf), lambda _, item: _as_lazy_image(item) or item)
        is_a_window = isinstance(sample, dict) and f"{path[0]}_is_pad" in sample
        if is_a_window and len(getattr(leaf, "shape", ())) == 2:  # Its steps are vectors.
            return leaf
        return _as_lazy_image(leaf) or leaf

    return tree.map_leaves(sample, as_images)


def _as_lazy_image(leaf: Any) -> LazyImage | None:
    """Of a sample that no transform has decoded."""
    if isinstance(leaf, bytes):
        step = DecodeVideo("image", start="center") if is_video(leaf) else Decode(max_side=1024)
        (decoded,) = Chain(step).record([{"image": leaf}], [0], lambda _: [])
        return None if isinstance(decoded, Failure) else Fields("image").first(decoded)
    if tv_tensors.kind_of(leaf) in tv_tensors.LABELS or isinstance(leaf, unbound.ClassNumbers):
        return None
    if schema.is_tensor(leaf) and leaf.is_floating_point():
        leaf = leaf.float()  # NumPy has no bfloat16.
    if isinstance(attempt(image_kind, schema.kind_of(leaf)), Failure):
        return None
    image = LazyImage.of(leaf)
    return image if min(image.size) >= _SMALLEST_SIDE and image.origin_mode else None


def _label(leaves: dict[str, Any]) -> Any:
    for wanted in _LABELS:
        for name, leaf in leaves.items():
            if wanted == name.replace("/", ".").rpartition(".")[2]:
                value = leaf.tolist() if hasattr(leaf, "tolist") else leaf
                value = value[0] if isinstance(value, list) and len(value) == 1 else value
                if isinstance(value, int | float | str | bytes):
                    return value.decode(errors="replace") if isinstance(value, bytes) else value
    return None
