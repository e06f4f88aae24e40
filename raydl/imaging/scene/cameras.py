"""Pairs intrinsics with their extrinsics, which gives the cameras that look at a scene."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from raydl.core import tree
from raydl.core.tree import Axis, Path, Tree
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.scene.fields import Extrinsics
from raydl.imaging.scene.parts import nearest, of_kind

Index = tuple[int, ...]


class Camera(NamedTuple):
    """Describes one camera at one moment."""

    projection: np.ndarray  # 3x4, from the scene to the pixels as they are now.
    intrinsics: Intrinsics
    place: Index  # Along the lists and axes that hold the cameras.
    shape: Index  # The lengths of those.
    is_in_window: bool = False  # If so, those two describe only the time axis.

    def frames(self, count: int) -> list[int]:
        """Returns its place along each axis that may be the time axis of `count` frames."""
        return [at for at, length in zip(self.place, self.shape, strict=True) if length == count]


def cameras_near(path: Path, sample: Tree, leaves: Mapping[Path, Tree]) -> list[Camera]:
    """Returns the cameras of the scene that the field at `path` belongs to."""
    lenses = of_kind(leaves, Intrinsics)
    poses = {at: leaf for at, leaf in of_kind(leaves, Extrinsics).items() if len(leaf.value)}
    projections = {at: lens for at, lens in lenses.items() if lens.starts_in_scene}
    if projections or not poses:
        lenses = projections
    depths = {at: tree.shared_depth(path, at) for at in lenses}
    depth = max(depths.values(), default=0)

    in_windows = _places_in_windows(sample, leaves)
    cameras = []
    for at, lens in lenses.items():
        if depths[at] < depth:
            continue
        if lens.starts_in_scene:
            pose_at = at
            to_camera = np.eye(4)
        else:
            pose_at = _extrinsics_for(at, poses)
            to_camera = poses[pose_at].scene_to_camera
        parting = max(tree.shared_depth(at, pose_at), depth)
        outer_index, outer_shape = _positions(sample, at, depth, parting)
        place, lists = _positions(sample, at, parting, len(at))
        try:
            own = _paired(lens, place, lists, to_camera)
        except ValueError:
            raise LostBinding(
                f"the intrinsics {tree.dotted(at)!r} do not pair up with the extrinsics "
                f"{tree.dotted(pose_at)!r}, of shape {to_camera.shape}, in just one way. Give both "
                "the same axes, or give each camera a dict with its image and its matrices."
            ) from None
        if len(own) == 1 and lens.image_id in in_windows and not lens.other_images:
            cameras.append(Camera(own[0].projection, lens, *in_windows[lens.image_id], True))
            continue
        for projection, _, index, shape, _ in own:
            cameras.append(Camera(projection, lens, outer_index + index, outer_shape + shape))
    return cameras


def _places_in_windows(
    sample: Tree, leaves: Mapping[Path, Tree]
) -> dict[Hashable, tuple[Index, Index]]:
    """Returns the frame of each image that `Windows` has given a time axis, and that axis's shape.

    Such a field has a mask beside it, and time is its outermost `Axis`.
    """
    masks = (name for name, _ in tree.children(sample) if str(name).endswith("_is_pad"))
    windowed = {str(name).removesuffix("_is_pad") for name in masks}
    if not windowed:
        return {}
    places: dict[Hashable, tuple[Index, Index]] = {}
    for path, image in of_kind(leaves, LazyImage).items():
        if windowed.isdisjoint(path):
            continue
        for depth, position in enumerate(path):
            frames = tree.get(sample, path[:depth])
            if isinstance(frames, Axis):
                places[image.image_id] = (int(position),), (len(frames),)
                break
    return places


def _extrinsics_for(lens: Path, poses: Mapping[Path, Extrinsics]) -> Path:
    """The nearest ones count. Then those under the same key, and then those named first."""
    return min(nearest(lens, poses), key=lambda at: (at[-1] not in lens, poses[at].rank))


def _paired(lens: Intrinsics, place: Index, lists: Index, poses: np.ndarray) -> list[Camera]:
    """Broadcasts intrinsics against extrinsics, given their place in lists of these lengths."""
    matrices = lens.value[..., :3, :]
    poses = poses[..., : matrices.shape[-1], :]
    if not lists and matrices.ndim == poses.ndim == 2:
        return [Camera(matrices @ poses, lens, (), ())]

    lens_shape = _aligned(lists + matrices.shape[:-2], poses.shape[:-2])
    pose_shape = _aligned(poses.shape[:-2], lens_shape)
    shape = np.broadcast_shapes(lens_shape, pose_shape)
    matrices = matrices.reshape(*lens_shape[len(lists) :], *matrices.shape[-2:])
    poses = poses.reshape(*pose_shape, *poses.shape[-2:])
    cameras = []
    for index in np.ndindex(shape):
        lens_index = _broadcast_index(index, lens_shape)
        if lens_index[: len(place)] == place:
            matrix = matrices[lens_index[len(place) :]]
            projection = matrix @ poses[_broadcast_index(index, pose_shape)]
            cameras.append(Camera(projection, lens, index, shape))
    return cameras


def _aligned(shape: Index, longer: Index) -> Index:
    """Lets (cameras,) broadcast against (cameras, frames). Raises if it fits either end."""
    extra = len(longer) - len(shape)
    if extra <= 0 or math.prod(shape) == 1 or shape != longer[: len(shape)]:
        return shape
    if shape == longer[extra:]:
        raise ValueError("there are as many frames as cameras")
    return shape + (1,) * extra


def _broadcast_index(index: Index, shape: Index) -> Index:
    own = index[len(index) - len(shape) :]
    return tuple(min(at, length - 1) for at, length in zip(own, shape, strict=True))


def _positions(sample: Tree, path: Path, start: int, stop: int) -> tuple[Index, Index]:
    """Returns the list positions in a stretch of a path, and the lengths of those lists."""
    index: Index = ()
    lengths: Index = ()
    for depth in range(max(start, 1), stop):
        position = path[depth]
        if isinstance(position, int):
            index += (position,)
            lengths += (len(tree.get(sample, path[:depth])),)
    return index, lengths
