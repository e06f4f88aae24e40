"""The step that makes the targets of a centre-based detector."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments, tree
from raydl.core.columns import Row
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind
from raydl.imaging.labels.bound_field import BoundField, LostBinding, PerBoxValues
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.ops import Size
from raydl.imaging.scene import peaks
from raydl.imaging.scene.declaration import Declaration
from raydl.imaging.scene.extent import Extent
from raydl.imaging.scene.fields import Boxes3D, Heat, PerRowValues, RowsId, SceneField
from raydl.imaging.scene.parts import Parts, first_leaf, naming, nearest
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.scene_step import SceneStep

_IGNORED = -1
_OUTDATED = "a heatmap cannot follow later changes. Put Heatmap after this step."
_USUAL_LABELS = Fields("labels")

Targets = dict[str, Tree]  # By what follows `name` in each field's name.


class _Rule(NamedTuple):
    min_overlap: float
    min_radius: int
    max_objects: int


_CENTERNET = _Rule(min_overlap=0.7, min_radius=0, max_objects=128)
_CENTERPOINT = _Rule(min_overlap=0.1, min_radius=2, max_objects=500)


class Heatmap(SceneStep):
    """Make centre heatmaps and what is regressed at their peaks, as CenterNet and CenterPoint do.

    An image's boxes give a map over that image. 3D boxes give a bird's-eye view, whose rows go
    along y and whose columns go along x. These fields appear beside the boxes. All but the first
    have `max_objects` rows, of which row i is box i, and are 0 where the mask is False.

    - `heatmap`: (classes, height, width), 1 in the cell of each centre. Where peaks overlap, the
      higher value counts. Boxes that share a cell each keep their row.
    - `heatmap_mask`: False for padding, the label -1, and a box with no area left in its image.
    - `heatmap_cell` and `heatmap_offset`: the centre's (column, row), and the fraction to add.
    - `heatmap_label`: the class.
    - `heatmap_size`: (width, height) in cells, or (length, width, height) in the scene's units.
    - In 3D, also `heatmap_z` of the centre, `heatmap_yaw` as (sine, cosine), `heatmap_velocity`,
      and `heatmap_velocity_mask`, which is False where the velocity is missing or NaN.

    Any other label out of range, a centre out of range, and too many boxes are errors.

    Args:
        boxes: It may be left out if the earlier steps have named only one kind. Where both kinds
            have one name, give the whole path: "boxes" or "cams.boxes".
        labels: Class numbers. By default, it is "labels" or else the boxes' only `per_box` field.
        stride: The side of a cell, in pixels or in the scene's units.
        range: For 3D boxes, as in `Filter3D`. By default, it is that of a `Filter3D` before.
        min_overlap: It sets the radius. The default is 0.7 in an image, and 0.1 in 3D.
        min_radius: In cells. The default is 0 in an image, and 2 in 3D.
        max_objects: The default is 128 in an image, and 500 in 3D.
        box_origin: As in `RandomScene3D`.
        name: What the names of the new fields begin with.

    Example:
        [T.Filter3D((-40, -40, 40, 40), boxes="boxes"), T.Heatmap(num_classes=3, stride=0.8)]
    """

    def __init__(
        self,
        boxes: str | None = None,
        labels: str | None = None,
        *,
        num_classes: int,
        stride: float,
        range: Sequence[float] | None = None,
        min_overlap: float | None = None,
        min_radius: int | None = None,
        max_objects: int | None = None,
        box_origin: str | None = None,
        name: str = "heatmap",
    ) -> None:
        for argument, value in (("boxes", boxes), ("labels", labels), ("name", name or 0)):
            if not isinstance(value, str | None):
                raise ArgumentTypeError(f"{argument} must be one field's name, not {value!r}.")
        self.num_classes = arguments.integer("num_classes", num_classes, 1)
        self.stride = arguments.number("stride", stride, 1e-6, 1e6)
        self.range = None if range is None else Extent.parse("range", range)
        self.name = name
        self._boxes = None if boxes is None else Fields(boxes)
        self._labels = None if labels is None else Fields(labels)
        self._origin = box_origin
        self._declaration = Declaration(boxes=boxes, box_origin=box_origin)
        given: dict[str, Tree] = {
            "min_radius": arguments.optional_integer("min_radius", min_radius),
            "max_objects": arguments.optional_integer("max_objects", max_objects, 1),
        }
        if min_overlap is not None:
            given["min_overlap"] = arguments.number("min_overlap", min_overlap, 0, 1)
        given = {argument: value for argument, value in given.items() if value is not None}
        self._rule_in_image = _CENTERNET._replace(**given)
        self._rule_in_scene = _CENTERPOINT._replace(**given)

    def _check_names(self, fields: Schema) -> None:
        self._declaration.check(fields)
        if self._labels:
            self._labels.first(fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if unbound.may_hold_labels(samples):
            samples = [context.attempt(auto_bind, sample, None) for sample in samples]
        return super()._run(samples, context)

    def _change(self, sample: Sample, key: int, context: TransformContext) -> Sample:
        chosen = self._chosen_boxes(sample)
        if not all(isinstance(first_leaf(part), Boxes | Boxes3D) for part in chosen.values()):
            if self.range is None:
                raise LostBinding(
                    "no step has declared the boxes. Name those of an image in Decode(boxes=...). "
                    "For 3D boxes, give range=, or put Filter3D before this step."
                )
            sample, _ = self._declaration.bind(sample)
            chosen = {path: tree.get(sample, path) for path in chosen}

        for path, boxes in chosen.items():
            with naming(path):
                labels = self._labels_of(sample, path, boxes)
                sample = self._with_targets(sample, path[:-1], self._targets(boxes, labels))
        return sample

    def _chosen_boxes(self, sample: Sample) -> Parts:
        """Returns whole fields, each of which may have an entry for each image."""
        found = _parts(sample, self._boxes) if self._boxes else _bound_boxes(sample)
        flat = {path: part for path, part in found.items() if isinstance(first_leaf(part), Boxes)}
        if self.range:
            found = {path: part for path, part in found.items() if path not in flat}
        elif flat and len(flat) < len(found):
            names = self._boxes.names if self._boxes else ()
            spellings = {path: _without_positions(path) for path in found}
            found = {path: part for path, part in found.items() if spellings[path] in names}
            if not found:
                choices = arguments.listed(dict.fromkeys(spellings.values()))
                raise LostBinding(f"there are 2D and 3D boxes. Give boxes= one of {choices}.")
        if not found:
            which = "3D boxes, which range= is for" if self.range else "boxes"
            raise LostBinding(f"there are no {which}. Name them in boxes=.")
        if self.range and self._boxes:  # Boxes of images that no step has bound lie deeper.
            return {path: found[path] for path in nearest((), found)}
        return found

    def _labels_of(self, sample: Sample, path: Path, boxes: Tree) -> Tree:
        owner = first_leaf(boxes).image_id
        fields = self._labels or _USUAL_LABELS
        for name, sibling in tree.children(tree.get(sample, path[:-1])):
            if fields.matching((*path[:-1], name)) and _is_value_of(first_leaf(sibling), owner):
                return sibling

        named = _parts(sample, fields)
        owners = {at: getattr(first_leaf(part), "image_id", None) for at, part in named.items()}
        own = [at for at in named if owners[at] == owner]
        unbound_ones = [at for at in named if owners[at] is None]
        lies_beside = any(at[:-1] == path[:-1] for at in unbound_ones)
        if not (own or lies_beside or self._labels):
            values = _fields_of(sample, lambda leaf: _is_value_of(leaf, owner))
            if len(values) == 1:
                return next(iter(values.values()))
        own = own or unbound_ones
        if not own:
            raise LostBinding("give labels= the name of the field with the class of each box.")
        return named[nearest(path, own)[0]]

    def _targets(self, boxes: Tree, labels: Tree) -> Targets:
        if isinstance(labels, BoundField):
            labels = labels.value
        if isinstance(boxes, Boxes3D):
            return self._in_scene(boxes, labels)
        if isinstance(boxes, Boxes):
            return self._in_image(boxes, labels)
        if len(labels) != len(boxes):
            raise ArgumentError(f"there are {len(labels)} lists of labels for {len(boxes)} images.")
        entries = [self._targets(entry, labels[name]) for name, entry in tree.children(boxes)]
        return {name: tree.rebuild(boxes, [each[name] for each in entries]) for name in entries[0]}

    def _in_image(self, boxes: Boxes, labels: Tree) -> Targets:
        if boxes.value.ndim != 2:
            raise ArgumentError(f"boxes must have shape (N, 4), not {boxes.value.shape}.")
        if self.stride < 1:
            raise LostBinding(f"stride counts pixels here, so it cannot be {self.stride}.")
        boxes.require_movable()
        classes = self._classes(labels, len(boxes.value))
        if np.isnan(boxes.value[classes != _IGNORED]).any():
            raise DataError("a box holds NaN")
        corners = boxes.clipped().astype(np.float64) / self.stride
        sizes = corners[:, 2:] - corners[:, :2]
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        classes[~(sizes > 0).all(axis=1)] = _IGNORED
        height, width = (math.ceil(side / self.stride) for side in boxes.size)
        rule = self._rule_in_image
        targets = self._draw(rule, (height, width), classes, centres, np.ceil(sizes), size=sizes)

        binding = {name: getattr(boxes, name) for name in ("image_id", "size", "is_entry")}
        heat = Heat(targets[""], **binding, other_images=boxes.other_images, stride=self.stride)
        if boxes.is_entry:  # So that each field becomes one array, as the images' other labels do.
            targets = {name: BoundField(value, **binding) for name, value in targets.items()}
        return {**targets, "": heat.copy_with(doubt=_OUTDATED)}

    def _in_scene(self, boxes: Boxes3D, labels: Tree) -> Targets:
        boxes.require_movable()
        if self._origin:
            boxes = boxes.copy_with(origin=self._origin)
        extent = self.range or boxes.extent
        if extent is None:
            raise LostBinding("3D boxes need a range. Put Filter3D after the steps that move them.")
        if not boxes.has_frames:
            targets = self._in_frame(boxes, boxes.frames[0], labels, extent.ground)
        elif len(labels) != len(boxes.frames):
            raise ArgumentError(f"{len(boxes.frames)} frames have {len(labels)} lists of labels.")
        else:
            pairs = zip(boxes.frames, labels, strict=True)
            frames = [self._in_frame(boxes, rows, own, extent.ground) for rows, own in pairs]
            targets = {name: np.stack([each[name] for each in frames]) for name in frames[0]}
        binding = RowsId((self.name,))
        heat = Heat(targets[""], binding, doubt=_OUTDATED, stride=self.stride, extent=extent)
        return {**targets, "": heat}

    def _in_frame(self, field: Boxes3D, rows: np.ndarray, labels: Tree, extent: Extent) -> Targets:
        if not len(rows):
            rows = np.empty((0, 7))
        classes = self._classes(labels, len(rows))
        is_object = classes != _IGNORED
        objects = rows[is_object]
        if not (np.isfinite(objects[:, :7]).all() and (objects[:, 3:6] > 0).all()):
            raise DataError("a 3D box holds NaN, or has a side that is not positive")
        _require_inside(objects, extent)

        boxes = rows.astype(np.float64)
        velocity = boxes[:, 7:] if boxes.shape[1] == 9 else np.full((len(boxes), 2), np.nan)
        has_velocity = np.isfinite(velocity[:, 0] + velocity[:, 1])
        return self._draw(
            self._rule_in_scene,
            extent.grid_size(self.stride),
            classes,
            centres=(boxes[:, :2] - extent.low) / self.stride,
            footprints=boxes[:, 3:5] / self.stride,
            size=boxes[:, 3:6],
            z=field.centres(boxes)[:, 2:3],
            yaw=np.column_stack([np.sin(boxes[:, 6]), np.cos(boxes[:, 6])]),
            velocity=np.where(has_velocity[:, None], velocity, 0),
            velocity_mask=has_velocity,
        )

    def _draw(
        self,
        rule: _Rule,
        grid: Size,
        classes: np.ndarray,
        centres: np.ndarray,
        footprints: np.ndarray,
        **regressed: np.ndarray,
    ) -> Targets:
        """Makes all targets, given each box's centre and footprint in cells."""
        is_object = classes != _IGNORED
        if is_object[rule.max_objects :].any():
            raise ArgumentError(f"{len(classes)} boxes exceed max_objects={rule.max_objects}.")
        labels = classes[is_object]
        # Nearly always, a slice will do, and it is much quicker.
        rows = slice(len(classes)) if len(labels) == len(classes) else np.flatnonzero(is_object)
        # Rounding may put a centre that is in range just outside the grid.
        cells = np.minimum(centres[rows].astype(np.int64), (grid[1] - 1, grid[0] - 1))
        radii = np.maximum(peaks.radii(footprints[rows], rule.min_overlap), rule.min_radius)
        targets = {"": peaks.draw(self.num_classes, grid, labels, cells, radii)}

        values = {
            "mask": is_object[rows],
            "cell": cells,
            "offset": centres[rows] - cells,
            "label": labels,
            **{name: value[rows] for name, value in regressed.items()},
        }
        for name, value in values.items():
            dtype = np.float32 if value.dtype.kind == "f" else value.dtype
            padded = np.zeros((rule.max_objects, *value.shape[1:]), dtype)
            padded[rows] = value
            targets[f"_{name}"] = padded
        return targets

    def _classes(self, labels: Tree, count: int) -> np.ndarray:
        given = np.asarray([] if labels is None else labels)
        if given.shape != (count,):
            raise ArgumentError(f"{count} boxes have labels of the shape {given.shape}.")
        if not count:
            return np.empty(0, np.int64)
        if given.dtype.kind not in "iuf" or (given.dtype.kind == "f" and (given % 1).any()):
            raise LostBinding("labels must be class numbers. Lookup() makes those of names.")
        wrong = given[(given < _IGNORED) | (given >= self.num_classes)]
        if len(wrong):
            raise ArgumentError(
                f"the label {wrong[0]} does not fit num_classes={self.num_classes}. Classes count "
                f"from 0, and {_IGNORED} marks a box to ignore."
            )
        return given.astype(np.int64)

    def _with_targets(self, sample: Sample, parent: Path, targets: Targets) -> Sample:
        fields = tree.get(sample, parent)
        if not isinstance(fields, dict):
            raise LostBinding("the boxes must lie in a dict. Rename makes one of a tuple.")
        new = {self.name + ending: value for ending, value in targets.items()}
        if taken := [name for name in new if name in fields]:
            raise LostBinding(f"it would overwrite the field {taken[0]!r}. Give another name=.")
        return tree.with_value(sample, parent, {**fields, **new})


def _require_inside(boxes: np.ndarray, extent: Extent) -> None:
    is_inside = extent.contains(boxes)
    if not is_inside.all():
        outside = boxes[~is_inside]
        raise ArgumentError(
            f"the box at x={outside[0, 0]:g}, y={outside[0, 1]:g} is outside the heatmap's range, "
            f"{extent}. Put Filter3D before this step."
        )


def _parts(sample: Tree, fields: Fields, path: Path = ()) -> Parts:
    """Returns the parts that `fields` names, which may be none."""
    found: Parts = {}
    for name, child in tree.children(sample):
        here = (*path, name)
        if fields.matching(here):
            found[here] = child
        elif isinstance(child, dict | list | tuple) and tree.is_branch(child):
            found |= _parts(child, fields, here)
    return found


def _bound_boxes(sample: Sample) -> Parts:
    return _fields_of(sample, lambda leaf: isinstance(leaf, Boxes | Boxes3D))


def _fields_of(sample: Sample, is_wanted: Callable[[Tree], bool]) -> Parts:
    """Returns the fields of the wanted leaves. Entries for several images make one field."""
    paths = [path for path, leaf in tree.leaves(sample) if is_wanted(leaf)]
    found: Parts = {}
    for path in paths:
        leaf = tree.get(sample, path)
        if leaf.is_entry:
            while isinstance(path[-1], int) and len(path) > 1:
                path = path[:-1]
        elif len(path) > 1 and _has_an_entry_for_each_key(tree.get(sample, path[:-1]), leaf):
            path = path[:-1]
        found[path] = tree.get(sample, path)
    return found


def _has_an_entry_for_each_key(parent: Tree, leaf: BoundField) -> bool:
    """Returns whether it is a dict of labels for a dict of images."""
    if not isinstance(parent, dict) or isinstance(leaf, SceneField | PerRowValues):
        return False
    return all(type(entry) is type(leaf) for entry in parent.values())


def _is_value_of(leaf: Tree, owner: object) -> bool:
    return isinstance(leaf, PerBoxValues) and leaf.image_id == owner


def _without_positions(path: Path) -> str:
    return tree.dotted(tuple(part for part in path if isinstance(part, str)))
