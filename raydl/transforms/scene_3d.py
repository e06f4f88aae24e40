"""The step that moves a whole 3D scene, and leaves what the cameras see as it is."""

import math
from collections.abc import Sequence

import numpy as np

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Sample
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging import options
from raydl.imaging.labels.binding import Names
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.scene.declaration import Declaration
from raydl.imaging.scene.fields import DrawnMove, Move, RowsId, SceneField
from raydl.imaging.scene.left_behind import require_whole_scene
from raydl.imaging.scene.parts import Parts, with_parts
from raydl.transforms.base import Step
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.scene_step import SceneStep, optional_fields

_VIEW = "the 3D scene"  # Without a name, the draws would equal those of an image step.


class RandomScene3D(SceneStep):
    """Mirror, turn, scale and shift a 3D scene, in that order. Images and depth maps stay true.

    The scene is right-handed, with z up. Boxes, points and extrinsics move together, so that each
    point keeps its coordinates in every camera. Each may have an entry for each frame of a window.
    A field that plainly belongs to the scene and is not named is an error. Later 3D steps know the
    fields that are named here.

    Args:
        rotate: Degrees about z, counter-clockwise: a range, or a number for ± that.
        scale: A range of factors.
        translate: The largest shift, as one number or as (x, y, z). It is drawn uniformly.
        flip: The probability of negating y, or a pair of those for x and for y.
        boxes: Shape (N, 7): the centre's x, y and z, the length along the heading, the width, the
            height, and the yaw in radians, counter-clockwise from +x. (N, 9) adds vx and vy, which
            may be NaN. The yaw comes out between -π and π.
        points: Shape (N, 3), or more columns that stay as they are.
        extrinsics: 4x4 or 3x4 matrices from the scene to the camera, with any leading axes. Also
            name here those that lead from the scene to pixels, which `Decode` binds as intrinsics.
        camera_to_scene: Whether the extrinsics lead the other way, or the names of those that do.
        upright: Whether cameras have their y axis downwards. If so, it is an error if that holds
            only with the opposite `camera_to_scene`.
        box_origin: "bottom" if a box's z is that of its bottom. By default it is "center".
        per_box: Fields with an entry for each box, which `Filter3D` drops with it.
        per_point: The same for points.
        matrix: The name of a new field, for the 4x4 matrix from the stored scene to the moved one.
        ignore: Fields that look like a part of the scene, and are to stay as they are.

    Example:
        T.RandomScene3D(22.5, (0.95, 1.05), flip=0.5, boxes="boxes", extrinsics="lidar2cam")
    """

    _random = "scene"

    def __init__(
        self,
        rotate: float | Sequence[float] = 0,
        scale: Sequence[float] = (1, 1),
        translate: float | Sequence[float] = 0,
        flip: float | Sequence[float] = 0,
        *,
        boxes: Names = None,
        points: Names = None,
        extrinsics: Names = None,
        camera_to_scene: bool | Names = False,
        upright: bool = True,
        box_origin: str | None = None,
        per_box: Names = None,
        per_point: Names = None,
        matrix: str | None = None,
        ignore: Names = None,
    ) -> None:
        self.rotate = options.around("rotate", rotate, low=-360, high=360)
        self.scale = arguments.interval("scale", scale, low=1e-6, high=1e6)
        self.translate = _largest_shifts(translate)
        self.flip = _flip_chances(flip)
        if not isinstance(matrix, str | None):
            raise ArgumentTypeError(f"matrix must be the name of a new field, not {matrix!r}.")
        self._matrix = matrix
        self._ignored = optional_fields(ignore)
        self._declaration = Declaration(
            boxes=boxes,
            points=points,
            extrinsics=extrinsics,
            per_box=per_box,
            per_point=per_point,
            box_origin=box_origin,
            camera_to_scene=camera_to_scene,
            upright=upright,
        )

    def _step(self) -> Step:
        return super()._step()._replace(pass_over=lambda sample: self._bind(sample)[0])

    def _check_names(self, fields: Schema) -> None:
        self._declaration.check(fields)

    def _change(self, sample: Sample, key: int, context: TransformContext) -> Sample:
        move = Move(self._draw(Draws(key, context.number, _VIEW)))
        sample, moving = self._bind(sample)
        moved: Parts = {}
        for path, field in moving.items():
            if isinstance(field, SceneField):
                moved[path] = field.moved_with_scene(move)
            else:
                moved[path] = field.copy_with(value=move.undone_before(field.value))
        return with_parts(sample, moved)

    def _bind(self, sample: Sample) -> tuple[Sample, Parts]:
        """Returns the sample with its scene bound, and the fields that are to move."""
        sample, leaves = self._declaration.bind(sample)
        moving = {path: leaf for path, leaf in leaves.items() if _moves(leaf)}
        if not moving:
            raise LostBinding("name what is to move, in boxes=, points= or extrinsics=.")
        require_whole_scene(leaves, self._ignored)
        if self._matrix is None:
            return sample, moving
        if not isinstance(sample, dict):
            raise LostBinding("matrix= needs samples that are dicts. Rename makes one of a tuple.")
        path = (self._matrix,)
        if self._matrix not in sample:
            moving[path] = DrawnMove(np.eye(4, dtype=np.float32), RowsId(path))
        elif not isinstance(sample[self._matrix], DrawnMove):
            raise LostBinding(f"matrix= would overwrite the field {self._matrix!r}.")
        return {**sample, self._matrix: moving[path]}, moving

    def _draw(self, draws: Draws) -> np.ndarray:
        angle = math.radians(draws.uniform(*self.rotate))
        scale = draws.uniform(*self.scale)
        shift = [draws.uniform(-most, most) for most in self.translate]
        sign_x, sign_y = (-1 if draws.chance(chance) else 1 for chance in self.flip)
        cos = scale * math.cos(angle)
        sin = scale * math.sin(angle)
        return np.array(
            [
                [sign_x * cos, -sign_y * sin, 0, shift[0]],
                [sign_x * sin, sign_y * cos, 0, shift[1]],
                [0, 0, scale, shift[2]],
                [0, 0, 0, 1],
            ]
        )


def _moves(leaf: object) -> bool:
    return isinstance(leaf, SceneField) or (isinstance(leaf, Intrinsics) and leaf.starts_in_scene)


def _largest_shifts(given: object) -> tuple[float, ...]:
    shifts = [arguments.number("translate", each, 0, 1e9) for each in options.several(given)]
    if len(shifts) not in (1, 3):
        raise ArgumentError(f"translate must be one number or (x, y, z), not {given!r}.")
    return tuple(shifts * (3 // len(shifts)))


def _flip_chances(given: object) -> tuple[float, ...]:
    if len(options.several(given)) == 1:
        return 0, arguments.number("flip", options.several(given)[0], 0, 1)
    return options.x_and_y("flip", given, 0, 1)
