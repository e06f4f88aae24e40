"""Binds the fields that a 3D step names. Those of earlier steps are bound already."""

from collections.abc import Mapping

import numpy as np

from raydl.core import arguments, schema, tree
from raydl.core.schema import Schema
from raydl.core.tree import Axis, Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.binding import Names
from raydl.imaging.labels.bound_field import BoundField, LostBinding, PerBoxValues
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.labels.per_box import length_of
from raydl.imaging.scene import matrices
from raydl.imaging.scene.fields import (
    BOX_WIDTHS,
    Boxes3D,
    Extrinsics,
    PerRowValues,
    Points,
    Rows,
    RowsId,
    is_of_scene,
)
from raydl.imaging.scene.parts import (
    Parts,
    first_leaf,
    naming,
    nearest,
    of_kind,
    with_parts,
    words_of,
)

_WIDTH_IN_AN_IMAGE = {Boxes3D: 4, Points: 2}


class Declaration:
    """Knows which fields of a sample are which part of the scene."""

    def __init__(
        self,
        *,
        boxes: Names = None,
        points: Names = None,
        extrinsics: Names = None,
        per_box: Names = None,
        per_point: Names = None,
        box_origin: str | None = None,
        camera_to_scene: bool | Names = False,
        upright: bool = True,
    ) -> None:
        self._boxes = arguments.names("boxes", boxes or ())
        self._points = arguments.names("points", points or ())
        self._extrinsics = arguments.names("extrinsics", extrinsics or ())
        self._per_box = arguments.names("per_box", per_box or ())
        self._per_point = arguments.names("per_point", per_point or ())
        self._origin = arguments.choice("box_origin", box_origin, ("center", "bottom", None))
        self._upright = arguments.flag("upright", upright)
        if isinstance(camera_to_scene, bool):
            self._to_scene = self._extrinsics if camera_to_scene else ()
        else:
            self._to_scene = arguments.names("camera_to_scene", camera_to_scene)
        if (camera_to_scene and not extrinsics) or set(self._to_scene) - set(self._extrinsics):
            raise ArgumentError("camera_to_scene is about the fields that extrinsics= names.")

        names = [*self._boxes, *self._points, *self._extrinsics, *self._per_box, *self._per_point]
        if len(set(names)) < len(names):
            raise ArgumentError(f"Each field can be named only once: {arguments.listed(names)}.")
        self._fields = Fields(names) if names else None

    def check(self, fields: Schema) -> None:
        """Refuses missing fields, and boxes whose shape the schema states and that cannot be."""
        named = self._find(fields)
        for name in self._boxes:
            for path, leaf in named[name].items():
                shape = leaf.shape if isinstance(leaf, schema.Array) else ()
                if len(shape) > 1 and shape[-1] not in (*BOX_WIDTHS, 4, 0, None):
                    with naming(path):
                        Boxes3D.require_shape(shape)  # type: ignore[arg-type]

    def bind(self, sample: Tree) -> tuple[Tree, Parts]:
        """Returns the sample with the named fields bound, and its leaves."""
        named = self._find(sample)
        changes: Parts = {}
        for kind, names in ((Boxes3D, self._boxes), (Points, self._points)):
            for rank, name in enumerate(names):
                changes |= _bind_rows(kind, rank, named[name])
        for rank, name in enumerate(self._extrinsics):
            changes |= self._bind_extrinsics(name, rank, named[name])
        sample = with_parts(sample, changes)

        leaves = dict(tree.leaves(sample))
        for path, leaf in leaves.items():
            if isinstance(leaf, BoundField) and leaf.doubt and is_of_scene(leaf):
                raise LostBinding(f"field {tree.dotted(path)!r}: {leaf.doubt}")
        changes = {}
        if self._origin:
            for path, boxes in of_kind(leaves, Boxes3D).items():
                changes[path] = boxes.copy_with(origin=self._origin)
        for kind, names in ((Boxes3D, self._per_box), (Points, self._per_point)):
            for name in names:
                changes |= _bind_values(name, named[name], of_kind(leaves, kind))
        if not changes:
            return sample, leaves
        sample = with_parts(sample, changes)
        return sample, dict(tree.leaves(sample))

    def _find(self, sample: Tree) -> dict[str, Parts]:
        """Returns the parts that each name leads to."""
        named: dict[str, Parts] = {}

        def note(path: Path, part: Tree) -> None:
            assert self._fields
            named.setdefault(max(self._fields.matching(path), key=len), {})[path] = part

        if self._fields:
            self._fields.replace(sample, note)
            self._fields.require(set(named), sample)
        return named

    def _bind_extrinsics(self, name: str, rank: int, parts: Parts) -> Parts:
        to_scene = name in self._to_scene
        bound: Parts = {}
        rig: list[matrices.Matrix] = []
        for path, part in _without_dicts(parts).items():
            with naming(path):
                if isinstance(first_leaf(part), Intrinsics):
                    bound[path] = tree.map_leaves(part, lambda _, leaf: _as_projection(leaf))
                elif not isinstance(part, Extrinsics):
                    _require_unbound(part)
                    template = Extrinsics(image_id=RowsId(path), rank=rank, to_scene=to_scene)
                    bound[path] = template.with_value(part)
                    rig += matrices.present(np.asarray(bound[path].value))
                elif to_scene and not part.to_scene:
                    raise LostBinding("pass camera_to_scene to the first step that names it.")

        # The cameras are judged together, since one alone may look upright in both directions.
        with naming((name,)):
            matrices.require_poses(rig, name)
            if self._upright:
                matrices.require_direction(rig, to_scene)
        return bound


def per_row(path: Path, value: Tree, owners: Mapping[Path, Rows]) -> PerRowValues:
    """Binds a value to the nearest boxes or points: those most alike in name, or named first.

    Lengths must not choose, since two fields have equally many rows in some samples.
    """

    def unlikeness(at: Path) -> tuple[int, int]:
        return len(words_of(at) ^ words_of(path)), owners[at].rank

    near = nearest(path, owners)
    owner_path = min(near, key=unlikeness)
    owner = owners[owner_path]
    if value is None:  # A table's null, where no box is.
        value = []
    if not has_rows_of(owner, value):
        counts = " and ".join(str(len(frame)) for frame in owner.frames)
        what = "boxes" if isinstance(owner, Boxes3D) else "points"
        problem = (
            f"it does not have one entry for each of the {counts} {what} in "
            f"{tree.dotted(owner_path)!r}."
        )
        if len(near) > 1:
            problem += f" If it goes with other {what}, begin its name with theirs."
        with naming(path):
            raise ArgumentError(problem)

    if owner.has_frames:  # An empty frame has no dtype of its own, whatever NumPy has made of it.
        value = Axis([] if _is_untyped(frame) else frame for frame in value)
    bound = PerRowValues(value, owner.image_id, owner.size, per_box=True)
    return bound.copy_with(has_frames=owner.has_frames)


def _is_untyped(frame: Tree) -> bool:
    return isinstance(frame, np.ndarray) and frame.shape == (0,) and frame.dtype == np.float64


def has_rows_of(owner: Rows, value: Tree) -> bool:
    """Returns whether a value has an entry for each row, in each frame."""
    counts = list(map(len, owner.frames))
    if not owner.has_frames:
        return [_length(value)] == counts
    return _length(value) == len(counts) and list(map(_length, value)) == counts


def _length(value: Tree) -> int | None:
    return len(value) if isinstance(value, list | tuple) else length_of(value)


def _without_dicts(parts: Parts) -> Parts:
    """A dict has an entry for each sensor, and each of those is a field of its own."""
    flat: Parts = {}
    for path, part in parts.items():
        if isinstance(part, dict) or (tree.is_branch(part) and isinstance(part[0], dict)):
            flat |= _without_dicts({(*path, name): child for name, child in tree.children(part)})
        else:
            flat[path] = part
    return flat


def _bind_rows(kind: type[Rows], rank: int, parts: Parts) -> Parts:
    """Binds the parts that one name leads to. An image's own labels may have that name too."""
    parts = _without_dicts(parts)
    own = {path: part for path, part in parts.items() if not _follows_an_image(part)}
    if parts and not own:
        with naming(next(iter(parts))):
            raise LostBinding("Decode has bound it to an image, so it is not in 3D.")

    outermost = nearest((), own)
    bound: Parts = {}
    for path, part in own.items():
        if isinstance(part, kind):
            continue
        if path not in outermost and _columns(part) in (_WIDTH_IN_AN_IMAGE[kind], 0):
            continue
        with naming(path):
            if kind is Boxes3D and type(part) is PerBoxValues:
                # Each goes with one of an image's boxes, so either is dropped with the other.
                template = kind(image_id=part.image_id, size=part.size, per_box=True, rank=rank)
                bound[path] = template.with_value(part.value)
            else:
                _require_unbound(part)
                bound[path] = kind(image_id=RowsId(path), rank=rank).with_value(part)
    return bound


def _bind_values(name: str, parts: Parts, owners: Mapping[Path, Rows]) -> Parts:
    """Binds each part to the nearest boxes or points, unless they have a nearer one."""
    if not owners:
        raise LostBinding(f"{name!r} needs boxes= or points=, in this step or an earlier one.")
    owner_ids = {owner.image_id for owner in owners.values()}
    free = [path for path, part in parts.items() if _owner_id(part) in (None, *owner_ids)]
    if not free:
        raise LostBinding(
            f"{name!r} goes with the boxes of an image. If the 3D boxes do too, row for row, name "
            "them in Decode(per_box=...). Otherwise, each kind of box needs a field of its own."
        )

    bound: Parts = {}
    for path in dict.fromkeys(path for at in owners for path in nearest(at, free)):
        if _owner_id(parts[path]) is None:
            bound[path] = per_row(path, parts[path], owners)
    return bound


def _owner_id(part: Tree) -> object:
    leaf = first_leaf(part)
    return leaf.image_id if isinstance(leaf, BoundField) else None


def _follows_an_image(part: Tree) -> bool:
    leaf = first_leaf(part)
    if isinstance(leaf, Boxes):
        return True
    return isinstance(leaf, BoundField) and not (is_of_scene(leaf) or type(part) is PerBoxValues)


def _require_unbound(part: Tree) -> None:
    leaf = first_leaf(part)
    if isinstance(leaf, BoundField):
        raise LostBinding(leaf.doubt or "an earlier step has declared it as something else.")


def _columns(part: Tree) -> int | None:
    """Returns the length of the last axis, which is 0 for an empty list."""
    kind = schema.kind_of(first_leaf(part))
    return kind.shape[-1] if isinstance(kind, schema.Array) and kind.shape else None


def _as_projection(leaf: Intrinsics) -> Intrinsics:
    if leaf.value.shape[-1] != 4:
        raise LostBinding("3x3 intrinsics say nothing about the scene. Name the extrinsics.")
    return leaf.copy_with(starts_in_scene=True)
