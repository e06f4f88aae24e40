"""A chain works on columns where it can, and goes row by row only to find a bad sample."""

import io

import numpy as np
import pytest
from PIL import Image

from raydl import transforms as T
from raydl.core.columns import Columns, PerSample
from raydl.transforms.internal.chain import Chain

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


def png(pixels=PIXELS):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def run(steps, **fields):
    columns = {
        name: PerSample(values) if isinstance(values, list) else values
        for name, values in fields.items()
    }
    length = len(next(iter(fields.values())))
    return Chain(steps).run_to_values(Columns(columns, length), np.arange(length, dtype=np.uint64))


@pytest.mark.parametrize(
    ("step", "method"),
    [
        (T.Decode(), "raydl.transforms.decode.rows_of"),
        (T.Cast("float32", "n"), "raydl.transforms.cast.Columns"),
        (T.Lookup([0, 1], "n"), "raydl.transforms.lookup.Columns"),
        (T.Map(lambda columns: columns, batched=True), "raydl.batching.column_map._as_column"),
    ],
)
def test_a_bug_in_the_column_path_is_raised(monkeypatch, step, method):
    def broken(*_):
        raise ValueError("our own bug")

    monkeypatch.setattr(method, broken)
    with pytest.raises(ValueError, match="our own bug"):
        run([step], image=[png(), png()], n=np.arange(2))


def half_of_a_pillow_image():
    return Image.open(io.BytesIO(png()[:300]))


@pytest.mark.parametrize(
    ("steps", "bad", "reason"),
    [
        ([], lambda: b"junk", "no image"),
        ([], lambda: None, "missing"),
        ([], lambda: "a.png", "a string"),
        ([], half_of_a_pillow_image, "truncated"),
        ([T.Resize(8)], lambda: np.zeros((0, 5, 3), np.uint8), "no pixels"),
        ([T.RandomCrop(10)], lambda: png(PIXELS[:4]), "too small"),
        ([T.Pad(6, padding_mode="reflect")], lambda: png(PIXELS[:4]), "too small"),
    ],
)
def test_a_bad_image_fails_alone(steps, bad, reason):
    failures = run([T.Decode(), *steps], image=[png(), bad(), png()]).failures()
    assert list(failures) == [1]
    assert reason in str(failures[1].error)


@pytest.mark.parametrize(
    "step",
    [
        T.Cast("uint8", "n"),
        T.Lookup([1, 2], "n"),
        T.Map(lambda c: {"n": [{1: 0, 2: 0}[n] for n in c["n"]]}, batched=True),
    ],
)
def test_a_bad_number_fails_alone(step):
    assert list(run([step], n=np.array([1, 300, 2])).failures()) == [1]


@pytest.mark.parametrize("more", [[], [T.Map(lambda sample: sample)]], ids=["columns", "rows"])
def test_images_come_out_as_plain_arrays(more):
    (row,) = run([T.Decode(), T.CenterCrop((12, 8)), *more], image=[png()]).rows()
    assert type(row["image"]) is np.ndarray
    assert np.array_equal(row["image"], PIXELS[:, 4:12].transpose(2, 0, 1))
