"""Erasing and mixing after `Normalize` give the same bytes wherever they run."""

import pickle

import numpy as np
import pytest
import torch

from raydl import collate
from raydl import transforms as T
from raydl.batching.deferring import deferring
from raydl.batching.image_stacking import stack_images
from raydl.batching.results import ImageBatch
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns
from raydl.imaging.renderer import cpu_backend
from raydl.transforms.internal.chain import Chain
from raydl.transforms.internal.context import SamplePlace

SIDE, COUNT = 96, 12
START = [T.Decode(), T.RandomResizedCrop(SIDE), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
MIX_UP, CUT_MIX = T.MixUp(num_classes=3), T.CutMix(num_classes=3)
DEFERRED = {
    "erasing": [T.RandomErasing(0.7, value=(0.5, 1, 2))],
    "noise": [T.RandomErasing(0.25, value="random")],
    "MixUp": [MIX_UP],
    "CutMix": [CUT_MIX],
    "both": [T.RandomErasing(0.7), MIX_UP, CUT_MIX, T.RandomErasing()],
    "either": [T.RandomErasing(0.7), T.RandomChoice([MIX_UP, CUT_MIX])],
}
NEEDED_AT_ONCE = {
    "flip": [T.RandomErasing(0.7), MIX_UP, T.RandomHorizontalFlip()],
    "levels": [T.RandomErasing(0.7), CUT_MIX, T.Normalize(0.1, 2), T.RandomErasing()],
    "Map": [T.RandomErasing(0.7), MIX_UP, T.Map(lambda image: image + 1, "image")],
    "Mosaic": [T.RandomErasing(0.7), T.Mosaic(SIDE)],
}


def rendered(photos, steps, wrap=lambda render: render):
    samples = Columns.of_rows([photos[2 * n] for n in range(COUNT)])
    keys, places = (
        np.arange(COUNT, dtype=np.uint64),
        [SamplePlace(0, 0, n, True) for n in range(COUNT)],
    )
    render = wrap(cpu_backend(use_dali=False).render)
    done = Chain([*START, *steps]).run(samples, keys, render, places=places)
    return [sample["image"] for sample in done.rows()]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("cut", [4, 5], ids=["between pairs", "within a pair"])
@pytest.mark.parametrize("name", DEFERRED)
def test_bytes_travel_and_the_consumer_finishes_them(photos, name, cut, layout):
    pool, images = BufferPool(0), rendered(photos, DEFERRED[name], deferring)
    expected = np.stack([image.chw() for image in rendered(photos, DEFERRED[name])])
    expected = expected if layout == "NCHW" else expected.transpose(0, 2, 3, 1)

    sent = [pickle.dumps(stack_images(part, layout, pool)) for part in (images[:cut], images[cut:])]
    assert sum(map(len, sent)) < 1.5 * COUNT * 3 * SIDE**2
    batch = ImageBatch.join(list(map(pickle.loads, sent)), pool)
    assert batch.finish_on_host(pool).tobytes() == expected.tobytes()
    on_device = batch.finish_on_device(torch.from_numpy(batch.pixels))
    assert on_device.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", [*DEFERRED, *NEEDED_AT_ONCE])
def test_later_steps_and_collators_see_finished_images(photos, name):
    steps = (DEFERRED | NEEDED_AT_ONCE)[name]
    ours, expected = (
        collate.Padded()(images).values
        for images in (rendered(photos, steps, deferring), rendered(photos, steps))
    )
    assert np.asarray(ours).tobytes() == np.asarray(expected).tobytes()
