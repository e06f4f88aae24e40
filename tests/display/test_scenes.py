"""`show()` draws 3D boxes, heatmaps and a bird's-eye view."""

import numpy as np
from PIL import ImageColor

from raydl import transforms as T
from raydl.display.colours import colour
from tests.helpers.driving import HEIGHT, RANGE, WIDTH, K, apply, batches, blank, box, corners, pose

SIDE, GAP, CAPTION = 224, 6, 20
SCALE = SIDE / WIDTH
MAGENTA = (255, 0, 255)


def tile(picture, number, height=SIDE * HEIGHT // WIDTH):
    left = GAP + number * (SIDE + GAP)
    return np.asarray(picture)[GAP + CAPTION :][:height, left : left + SIDE]


def places(pixels, rgb):
    return np.argwhere((np.abs(pixels.astype(int) - rgb) < 30).all(axis=-1))[:, ::-1]


def test_boxes_are_projected_and_cut_at_the_near_plane():
    boxes = [box(10, 2, yaw=0.4), box(0, -2, size=(12, 1, 1)), box(-10, 0)]
    sample = {"image": [blank()] * 2, "K": K, "E": [pose(0), pose(180)], "boxes": boxes}
    steps = [
        T.Decode(intrinsics="K"),
        T.RandomScene3D(180, (0.5, 2), 1, 0.5, boxes="boxes", extrinsics="E"),
    ]
    picture = batches(steps, [sample]).show()
    front, back = (
        [places(tile(picture, n), ImageColor.getrgb(colour(b))) for b in range(3)] for n in (0, 1)
    )
    projected = apply(K @ pose()[:3], corners(boxes[0]))
    for corner in projected[:, :2] / projected[:, 2:] * SCALE:
        assert np.linalg.norm(front[0] - corner, axis=1).min() < 1.5
    # The long box passes the camera on its right, so none of it is on the left.
    assert front[1][:, 0].min() > SIDE / 2 and front[1][:, 0].max() == SIDE - 1
    assert not len(front[2]) and len(back[2]) and not len(back[0])


def test_a_heatmap_lies_over_its_image():
    sample = {"image": blank(), "boxes": [[34, 2, 58, 26]], "labels": [0]}
    steps = [T.Decode(boxes="boxes"), T.Heatmap(num_classes=1, stride=4)]
    hot = places(tile(batches(steps, [sample]).show(), 0), MAGENTA)
    np.testing.assert_allclose(hot.mean(axis=0) / SCALE, (46, 14), atol=0.5)


def test_a_scene_without_images_is_shown_from_above():
    sample = {"boxes": [box(10.5, 5.5)], "labels": [0], "points": [[-10, -15, 0]]}
    steps = [T.Filter3D(RANGE, boxes="boxes", points="points"), T.Heatmap(num_classes=1, stride=1)]
    above = tile(batches(steps, [sample]).show(), 0, SIDE)

    def in_scene(rgb):
        return (places(above, rgb) + 0.5) / SIDE * (40, -40) + (-20, 20)

    np.testing.assert_allclose(in_scene(MAGENTA).mean(axis=0), (10.5, 5.5), atol=0.3)
    np.testing.assert_allclose(in_scene((190, 190, 190)), [(-10, -15)], atol=0.3)
    outline = in_scene(ImageColor.getrgb(colour(0)))
    np.testing.assert_allclose(
        [outline.min(0), outline.max(0)], [(8.5, 4.5), (12.5, 6.5)], atol=0.3
    )


def test_an_empty_scene():
    step = T.RandomScene3D(boxes="boxes", points="points")
    assert batches(step, [{"boxes": [], "points": []}]).show().width == SIDE + 2 * GAP
