"""Refuses 3D steps that would leave a part of the scene where it is, or its rows uneven."""

from collections.abc import Iterator, Mapping

import numpy as np

from raydl.core import schema, tree
from raydl.core.tree import Fields, Path, Tree
from raydl.imaging import ops
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField, LostBinding, PerBoxValues
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.scene import matrices
from raydl.imaging.scene.declaration import has_rows_of
from raydl.imaging.scene.fields import BOX_WIDTHS, MATRIX_SHAPES, Boxes3D, Extrinsics, Points, Rows
from raydl.imaging.scene.parts import of_kind, words_of

_BOX_WORDS = {"box", "boxe", "bbox", "bboxe", "cuboid"}  # Words are compared without a last "s".
_POINT_WORDS = {"point", "pt", "lidar", "radar", "cloud", "pointcloud", "pcd", "xyz", "sweep"}
_PATH_WORDS = {"trajectory", "trajectorie", "traj", "waypoint", "lane", "polyline"}
_GRID_WORDS = {"bev", "occupancy", "occ", "voxel"}
_DIRECTION_WORDS = {"velocity", "velocitie", "vel", "yaw", "heading", "normal"}
_LENS_SHAPES = ((3, 3), *MATRIX_SHAPES)
_SMALLEST_CLOUD = 256
_MOST_UNNAMED_COLUMNS = 8
_MOST_COLUMNS = 32  # A wider array is a map, such as the depths that a lidar has measured.
_NO_COINCIDENCE = 5000  # Hardly any other field has just as many rows.

_BOXES = "holds 3D boxes. Name it in boxes="
_POINTS = "holds points. Name it in points=, or in per_point= if it only describes them"
_POSES = "holds poses or projections. Name it in extrinsics="


def require_whole_scene(leaves: Mapping[Path, Tree], ignored: Fields | None) -> None:
    """Before the scene moves, refuses what plainly belongs to it and would not move."""
    kinds = set(map(type, leaves.values()))
    has_extrinsics = Extrinsics in kinds or any(
        lens.starts_in_scene for lens in of_kind(leaves, Intrinsics).values()
    )
    for path, leaf in leaves.items():
        if isinstance(leaf, Intrinsics):
            problem = _problem_of_intrinsics(leaf, has_extrinsics)
        elif isinstance(leaf, PerBoxValues):
            problem = _problem_of_row_values(path, leaf.value)
        elif isinstance(leaf, BoundField | LazyImage | str | bytes):
            continue
        else:
            problem = _problem_of_array(path, leaf, kinds) or _problem_of_lens(leaf, leaves)
        if problem and not (ignored and ignored.covers(path)):
            name = unbound.name_of(path) or tree.dotted(path)
            raise LostBinding(
                f"the scene would move without {tree.dotted(path)!r}, which {problem}. To leave "
                f"it as it is, pass ignore={name!r}."
            )


def require_row_fields(sample: Tree, path: Path, ignored: Fields | None, is_strict: bool) -> None:
    """Refuses a field that has an entry for each row, and would not be filtered with them.

    Any field may have that length by chance. So only a trial `is_strict`, and a run is stopped
    only where chance is unlikely.
    """
    rows = tree.get(sample, path)
    parent = path[:-1]
    siblings = tree.get(sample, parent)
    count = sum(map(len, rows.frames))
    is_boxes = isinstance(rows, Boxes3D)
    lacks_labels = is_boxes and not _has_row_values(siblings, rows)
    if not (is_strict or lacks_labels or count >= _NO_COINCIDENCE):
        return
    for other, value in _parts_below(siblings, parent):
        if unbound.name_of(other).endswith("_is_pad"):  # It counts the frames of a window.
            continue
        if not has_rows_of(rows, value) or (ignored and ignored.covers(other)):
            continue
        if _holds_cameras(value) or _holds_images(value):
            continue
        argument = "per_box" if is_boxes else "per_point"
        name = tree.dotted(other)
        raise LostBinding(
            f"{name!r} seems to have an entry for each row of {tree.dotted(path)!r}, and would no "
            f"longer fit. Name it in {argument}=, or pass ignore={name!r} if that is chance."
        )


def _problem_of_intrinsics(field: Intrinsics, has_extrinsics: bool) -> str | None:
    if field.starts_in_scene:
        return None
    found = matrices.present(field.value) if field.value.shape[-1] == 4 else []
    if not all(map(matrices.starts_at_the_camera, found)):
        return _POSES
    if has_extrinsics:
        return None
    return "is a camera. Name the matrix from the scene to that camera in extrinsics="


def _problem_of_row_values(path: Path, value: Tree) -> str | None:
    words = words_of(path)
    if words & _DIRECTION_WORDS:
        return "holds directions. A box takes its yaw and velocity as columns 6 to 8"
    shape = _shape(value)
    if words & _BOX_WORDS and len(shape) > 1 and shape[-1] in BOX_WIDTHS:
        return _BOXES
    if words & _PATH_WORDS and len(shape) > 2:
        return "holds paths"
    return None


def _problem_of_array(path: Path, value: Tree, kinds: set[type]) -> str | None:
    shape = _shape(value)
    if len(shape) < 2 or 0 in shape:
        return None
    words = words_of(path)
    rows, columns = shape[-2:]
    if _are_poses(value, shape):
        return _POSES
    if (rows, columns) == (3, 3) and "rot" in {word[:3] for word in words}:
        return "holds rotations. Join them with their shifts, and name that in extrinsics="
    if words & _GRID_WORDS:
        return "is a grid in the scene. Make it after this step"
    if columns > _MOST_COLUMNS:
        return None
    if words & _BOX_WORDS and columns >= 6:
        return _BOXES
    if words & (_POINT_WORDS | _PATH_WORDS) and columns >= 3 and not _holds_cameras(value):
        return _POINTS
    if words & _PATH_WORDS:
        return "holds paths. Give them a z, and name them in points="
    if words & _DIRECTION_WORDS and columns in (2, 3):
        return "holds directions. A box takes its velocity as columns 7 and 8"

    # Whatever it is called, the first of its kind is too plain to miss.
    if len(shape) > 2 or np.asarray(value).dtype.kind != "f":
        return None
    if Boxes3D not in kinds and columns in BOX_WIDTHS and (np.asarray(value)[:, 3:6] > 0).all():
        return _BOXES
    if Points not in kinds and rows >= _SMALLEST_CLOUD and 3 <= columns <= _MOST_UNNAMED_COLUMNS:
        return _POINTS
    return None


def _problem_of_lens(value: Tree, leaves: Mapping[Path, Tree]) -> str | None:
    if _shape(value)[-2:] not in _LENS_SHAPES:
        return None
    found = matrices.present(np.asarray(value))
    if not found or not all(matrices.is_lens(each) and each[0][0] > 2 for each in found):
        return None
    recorded = (op for image in of_kind(leaves, LazyImage).values() for op in image.recorded)
    if any(isinstance(op, ops.Geometric) for op in recorded):
        return "is a camera that has not followed its image. Name it in Decode(intrinsics=...)"
    return None


def _are_poses(value: Tree, shape: tuple[int, ...]) -> bool:
    found = matrices.present(np.asarray(value)) if shape[-2:] in MATRIX_SHAPES else []
    return bool(found) and all(map(matrices.is_pose_or_projection, found))


def _holds_cameras(value: Tree) -> bool:
    """Six boxes beside six cameras, or four beside one 4x4 matrix, are too common to refuse."""
    shape = _shape(value)
    found = matrices.present(np.asarray(value)) if shape[-2:] in _LENS_SHAPES else []
    return bool(found) and (all(map(matrices.is_lens, found)) or _are_poses(value, shape))


def _has_row_values(siblings: Tree, rows: Rows) -> bool:
    parts = (part for _, part in _parts_below(siblings, ()))
    return any(isinstance(part, PerBoxValues) and part.image_id == rows.image_id for part in parts)


def _holds_images(value: Tree) -> bool:
    leaves = (leaf for _, leaf in tree.leaves(value))
    return any(isinstance(leaf, BoundField | LazyImage | bytes) for leaf in leaves)


def _parts_below(branch: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
    """Yields the values and lists in a branch and its dicts, but for those of a camera."""
    for name, child in tree.children(branch):
        if not isinstance(child, dict):
            yield (*path, name), child
        elif not any(isinstance(each, LazyImage | bytes) for each in child.values()):
            yield from _parts_below(child, (*path, name))


def _shape(value: Tree) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return value.shape if value.dtype.kind in "biuf" else ()
    if isinstance(value, int | float):
        return ()
    kind = schema.kind_of(value)
    return kind.shape if isinstance(kind, schema.Array) else ()  # type: ignore[return-value]
