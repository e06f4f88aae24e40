"""Where the corners of 3D boxes are, and which boxes a camera sees."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from raydl.imaging.labels.outlines import Outline
from raydl.imaging.scene.cameras import Camera

# Along a box's length, width and height. The last four corners are its front.
_CORNER_SIGNS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
EDGES = np.array([(a, b) for a in range(8) for b in range(a, 8) if (a ^ b) in (1, 2, 4)])
_ROUNDING = 1e-9


def half_axes(boxes: np.ndarray) -> np.ndarray:
    """Returns (N, 3, 3): for each box, the vectors from its centre to its front, left and top."""
    halves = boxes[:, 3:6].astype(np.float64) / 2
    cos = np.cos(boxes[:, 6], dtype=np.float64)
    sin = np.sin(boxes[:, 6], dtype=np.float64)
    axes = np.zeros((len(boxes), 3, 3))
    axes[:, 0, 0] = cos * halves[:, 0]
    axes[:, 0, 1] = sin * halves[:, 0]
    axes[:, 1, 0] = -sin * halves[:, 1]
    axes[:, 1, 1] = cos * halves[:, 1]
    axes[:, 2, 2] = halves[:, 2]
    return axes


def corners(centres: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Returns (N, 8, 3)."""
    return centres[:, None, :3] + _CORNER_SIGNS @ axes


def are_seen(centres: np.ndarray, boxes: np.ndarray, cameras: Sequence[Camera]) -> np.ndarray:
    """Tells for each box whether any part of it is in any camera's view. Nothing hides a box.

    In homogeneous pixel coordinates, a view is the cone through the corners of its outline, and a
    box is a parallelepiped. So nothing is divided by a depth, which may be zero or negative.
    """
    views = [(camera.projection, camera.intrinsics.outline()) for camera in cameras]
    views = [(matrix, outline) for matrix, outline in views if len(outline) > 2]
    if not views:
        return np.zeros(len(boxes), bool)
    projections = np.array([matrix for matrix, _ in views])
    rays, walls = _cones(tuple(outline for _, outline in views))
    planes = walls @ projections  # The walls in the scene's coordinates.
    planes[~projections.any(axis=(1, 2)), :, 3] = -1  # A missing camera sees nothing.

    def are_inside(points: np.ndarray) -> np.ndarray:
        """Returns (cameras, walls, points)."""
        return planes[:, :, :3] @ points[:, :3].T + planes[:, :, 3:] >= 0

    # Nearly all boxes have their centre or a corner in a view, or all corners behind one wall.
    is_seen = np.asarray(are_inside(centres).all(axis=1).any(axis=0))
    if is_seen.all():
        return is_seen
    rest = np.flatnonzero(~is_seen)
    axes = half_axes(boxes[rest])
    sides = are_inside(corners(centres[rest], axes).reshape(-1, 3))
    sides = sides.reshape(*planes.shape[:2], len(rest), 8)
    has_a_corner = np.any(sides.all(axis=1), axis=(0, 2))
    is_seen[rest] = has_a_corner

    cones, unclear = np.nonzero(np.all(sides.any(axis=3), axis=1) & ~has_a_corner)
    if len(unclear):
        to_pixels = projections[cones, :, :3].transpose(0, 2, 1)
        middles = (centres[rest[unclear], None, :3] @ to_pixels)[:, 0] + projections[cones, :, 3]
        are_apart = _are_apart(middles, axes[unclear] @ to_pixels, rays[cones])
        is_seen[rest[unclear[~are_apart]]] = True
    return is_seen


@lru_cache(maxsize=8)  # Most samples have the same plain rectangles.
def _cones(outlines: tuple[Outline, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rays through the corners, and the inward normals of the walls between those.

    Both are (cameras, corners, 3). An outline with fewer corners repeats its last.
    """
    count = max(map(len, outlines))
    padded = [outline + outline[-1:] * (count - len(outline)) for outline in outlines]
    rays = np.array([[(x, y, 1.0) for x, y in outline] for outline in padded])
    walls = _cross(rays, np.roll(rays, -1, axis=1))
    return rays, walls * np.sign(walls @ rays.mean(axis=1)[:, :, None])


def _are_apart(middles: np.ndarray, spans: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Looks for a plane between each box and its cone, other than the cone's own walls.

    If there is one, there is one along a face of the box, or along an edge of each.
    """
    faces = _cross(spans, spans[:, [1, 2, 0]])
    along_edges = _cross(spans[:, :, None], rays[:, None]).reshape(len(rays), -1, 3)
    normals = np.concatenate([faces, along_edges], axis=1)
    normals = np.concatenate([normals, -normals], axis=1)

    slack = _ROUNDING * np.abs(normals) @ np.abs(rays).transpose(0, 2, 1)
    holds_the_cone = (normals @ rays.transpose(0, 2, 1) >= -slack).all(axis=2)
    reaches = np.abs(normals @ spans.transpose(0, 2, 1)).sum(axis=2)
    misses_the_box = (normals @ middles[:, :, None])[..., 0] + reaches < 0
    return (holds_the_cone & misses_the_box).any(axis=1)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Works as `np.cross`, which takes several times as long on small arrays."""
    after = [1, 2, 0]
    before = [2, 0, 1]
    return first[..., after] * second[..., before] - first[..., before] * second[..., after]
