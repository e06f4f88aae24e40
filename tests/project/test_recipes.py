"""The vision recipes in examples/."""

import math

import pytest
import torch

from examples import deit, detection, diffusion, dino, driving, scenes, segmentation
from raydl import sources
from tests.helpers.support import IN_PROCESS


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    drawn = scenes.draw_coco(tmp_path_factory.mktemp("coco"), 22)
    return lambda **options: sources.Coco(*drawn, masks=True, **options)


def test_deit(folder):
    assert math.isfinite(deit.main(folder, readers=IN_PROCESS))


def test_diffusion(folder):
    first, *_, last = diffusion.main(folder, side=32, epochs=4, readers=IN_PROCESS)
    assert last < 0.8 * first
    batches = list(diffusion.make_loader(sources.ImageFolder(folder), 32, readers=IN_PROCESS))
    assert len({batch["image"].shape[2:] for batch in batches}) > 1
    for batch in batches:
        assert diffusion.time_ids(batch)[0, 4:].tolist() == [*batch["image"].shape[2:]]


def test_dino(folder):
    large, small = dino.main(folder, readers=IN_PROCESS)
    assert large.shape == (16, 3, 224, 224) and small.shape == (48, 3, 96, 96)
    assert len({view.sum().item() for view in small}) == 48


@pytest.mark.parametrize("recipe", ["scale_jitter", "mosaic", "zoom_and_crop"])
def test_detection(coco, recipe):
    objects = 0
    for batch in detection.make_loader(coco(), getattr(detection, recipe)(128), readers=IN_PROCESS):
        for boxes, labels, masks in zip(*(batch[n] for n in detection.TARGETS), strict=True):
            assert len(boxes) == len(labels) == len(masks) and labels.dtype == torch.int64
            for (left, top, right, bottom), mask in zip(boxes, masks, strict=True):
                rows, columns = mask.nonzero().T
                assert ((left - 4 <= columns) & (columns <= right + 4)).all()
                assert ((top - 4 <= rows) & (rows <= bottom + 4)).all()
                objects += bool(len(rows))
    assert objects > 40


def test_segmentation(coco):
    made = segmentation.make_loader(coco(keypoints=True), scenes.FLIP_PAIRS, 96, readers=IN_PROCESS)
    batches = list(made)
    labels = torch.cat([batch["segments"] for batch in batches]).unique().tolist()
    assert labels == [0, *scenes.CLASSES, segmentation.IGNORED]
    faces = torch.cat([own for batch in batches for own in batch["keypoints"]])
    assert (faces[:, 1, 0] > faces[:, 2, 0]).all()  # A left eye is on the right, flipped or not.


def test_driving():
    batch = next(iter(driving.make_loader(driving.Streets(), readers=IN_PROCESS)))
    assert batch["cams"]["image"].shape == (4, 6, 3, 96, 192)
    assert batch["cams"]["ego2cam"].shape == (4, 6, 4, 4)
    assert batch["heatmap_mask"].sum(1).tolist() == list(map(len, batch["boxes"]))
    losses = driving.main(24, readers=IN_PROCESS)
    assert sum(losses[-6:]) < 0.7 * sum(losses[:6])
