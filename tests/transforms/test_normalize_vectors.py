"""`Normalize` takes vectors, and never takes one for an image or an image for one."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import encode, loader, photo

RNG = np.random.default_rng(0)


def first(source, steps, **options):
    options = {"transform": steps, "sampler": samplers.Sequential(), **options}
    return next(iter(loader(source, len(source), **options)))


@pytest.mark.parametrize("shape", [(), (7,), (3,), (16, 7), (16, 3), (3, 3), (16, 1), (2, 17, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_rows_and_columns_agree_with_numpy(shape, dtype, monkeypatch):
    values = RNG.normal(1000, 50, (6, *shape)).astype(dtype)
    flat = values.reshape(-1, *shape[-1:] or (1,)).astype(float)
    mean, std = flat.mean(0), flat.std(0)
    expected = ((flat - mean) / std).astype(np.float32).reshape(values.shape)
    step = T.Normalize(mean, std, field="action")
    for change in (np.asarray, np.ndarray.tolist, torch.as_tensor):
        rows = [{"action": change(np.array(each))} for each in values]
        np.testing.assert_array_equal(first(rows, step)["action"], expected, strict=True)

    table = sources.Table({"action": values, "image": [encode(photo())] * 6})
    monkeypatch.setattr(T.Normalize, "_apply", None)
    for steps in ([step], [T.Decode(), T.Normalize(0.5, 0.5), step]):
        np.testing.assert_array_equal(first(table, steps)["action"], expected, strict=True)


def test_lists_of_any_length():
    table = sources.Table(pa.table({"x": [[1.0, 3.0], [5.0]], "y": [[1.0, 3.0], [5.0, 7.0]]}))
    steps = [T.Normalize(1, 2, field="x"), T.Normalize([1, 3], [2, 1], field="y")]
    batch = first(table, steps, collate={"x": collate.Ragged()})
    assert batch["x"].values.tolist() == [0, 1, 2]
    assert batch["y"].tolist() == [[0, 0], [2, 4]]


def test_a_constant_component_is_only_shifted():
    step = T.Normalize([5, 100, 0, 0], [0, 1e-6, 1e-6, 0], field="state")
    result = step({"state": np.array([5.5, 100, 1e-6, 0])}, RNG)["state"]
    assert result.tolist() == [0.5, 0, 1, 0]
    with pytest.raises(ArgumentError, match="std must not be zero"):
        loader([{"rgb": photo()}], 1, transform=T.Normalize(0.5, (1, 1, 0), field="rgb"))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "count", "expected"),
    [
        ("image", (5, 7), "float32", 1, (1, 5, 7)),
        ("depth", (5, 7), "float32", 1, (1, 5, 7)),
        ("thermal", (32, 48), "float32", 1, (1, 32, 48)),
        ("x", (28, 28), "uint8", 1, (1, 28, 28)),
        ("x", (32, 32, 3), "float32", 3, (3, 32, 32)),
        ("x", (3, 4, 5), "float32", 3, (3, 4, 5)),
        ("state", (32, 32, 3), "uint8", 3, (3, 32, 32)),
        ("observation.images.top", (4, 5, 3), "float32", 3, (3, 4, 5)),
        ("x", (50, 32), "float32", 32, (50, 32)),
        ("x", (16, 1), "float32", 1, (16, 1)),
        ("action", (50, 32), "float32", 1, (50, 32)),
        ("image_embedding", (50, 32), "float32", 1, (50, 32)),
        ("points", (16, 1024, 3), "float32", 3, (16, 1024, 3)),
        ("x", (16, 7), "float32", 1, "vectors=True"),
        ("x", (2, 17, 3), "float32", 3, "vectors=True"),
        ("x", (3, 17, 3), "float32", 3, "vectors=True"),
        ("action", (16, 7), "float32", 6, "6 components"),
        ("image", (784,), "uint8", 1, "not a uint8, uint16 or float image"),
    ],
)
def test_which_arrays_are_images(name, shape, dtype, count, expected):
    rows = [{name: np.ones(shape, dtype)}]
    step = T.Normalize([0.5] * count, 0.5, field=name)
    if isinstance(expected, tuple):
        assert first(rows, step)[name].shape[1:] == expected
        return
    with pytest.raises(ArgumentError, match=expected):
        loader(rows, 1, transform=step)


def test_the_argument_overrules():
    sample = {"x": np.ones((2, 17, 3), np.float32)}
    for vectors, shape in [(True, (2, 17, 3)), (False, (3, 2, 17))]:
        assert T.Normalize([0] * 3, 1, field="x", vectors=vectors)(sample, RNG)["x"].shape == shape


def test_statistics_of_images_as_lerobot_stores_them():
    assert T.Normalize(np.full((3, 1, 1), 0.5), torch.ones(3, 1, 1)).mean == (0.5,) * 3


@pytest.mark.parametrize("between", [[], [T.Map(abs, "audio")], [T.SpecAugment(1, 4, 1, 4)]])
@pytest.mark.parametrize("mean", [-4.0, np.arange(20.0)], ids=["one", "each band"])
def test_a_spectrogram_keeps_its_shape(mean, between):
    sound = {"array": RNG.normal(size=3200).astype(np.float32), "sampling_rate": 16_000}
    steps = [T.LogMel(n_mels=20), *between]
    plain = first([{"audio": sound}], steps)["audio"].numpy()
    steps += [T.Rename({"audio": "x"}), T.Normalize(mean, 2, field="x")]
    expected = (plain - np.reshape(mean, (-1, 1))) / 2
    np.testing.assert_allclose(first([{"audio": sound}], steps)["x"], expected, 1e-6, 1e-6)


def test_a_transposed_spectrogram_is_no_image():
    sound = {"array": RNG.normal(size=8000).astype(np.float32), "sampling_rate": 16_000}
    steps = [T.LogMel(n_mels=20), T.Map(lambda sample: {"x": sample["audio"].T})]
    plain = first([{"audio": sound}], steps)["x"]
    assert torch.equal(
        first([{"audio": sound}], [*steps, T.Normalize(0, 2, field="x")])["x"], plain / 2
    )


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_small_spread_around_a_large_mean_is_scaled(dtype):
    times = (1.7e9 + np.arange(16).reshape(8, 2) * 10).astype(dtype)
    table = sources.Table({"state": times})
    stats = table.statistics("state")["state"]
    normalize = T.Normalize(stats["mean"], stats["std"], field="state")
    expected = (times - times.mean(0)) / times.std(0)
    for source in (table, [{"state": torch.from_numpy(row)} for row in times]):
        made = loader(source, 8, sampler=samplers.Sequential(), transform=normalize)
        np.testing.assert_allclose(next(iter(made))["state"], expected, atol=1e-6)
