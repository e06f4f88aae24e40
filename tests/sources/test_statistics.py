"""`statistics` agrees with NumPy, on any number of cores, and its cache never goes stale."""

import os
import shutil
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from raydl import sources
from raydl import transforms as T
from raydl.core.tree import Axis
from raydl.errors import ArgumentError, SampleError
from raydl.sources.base import data_of
from raydl.sources.statistics import cache, measuring, summary
from tests.helpers.support import REPOSITORY, encode, eventually, loader, photo, run_script

RNG = np.random.default_rng(0)
SHARES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


@pytest.fixture(autouse=True)
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache").glob("raydl/statistics/*"))


@pytest.fixture
def passes(monkeypatch):
    made = []
    measure = measuring._measure

    def counted(data, fields):
        made.append([field.name for field in fields])
        return measure(data, fields)

    monkeypatch.setattr(measuring, "_measure", counted)
    return made


def of_rows(rows):
    return sources.Function(rows.__getitem__, len(rows))


def settled(source):
    """A file has no version until its clock has ticked."""
    eventually(lambda: cache.Entries.of(data_of(source), None), seconds=5)
    return source


def assert_as_numpy(found, values):
    values = np.asarray(values, np.float64)
    expected = {
        "mean": np.nanmean(values, 0),
        "std": np.nanstd(values, 0),
        "min": np.nanmin(values, 0),
        "max": np.nanmax(values, 0),
        **{name: np.nanquantile(values, share, 0) for name, share in SHARES.items()},
        "count": (~np.isnan(values)).sum(0),
    }
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-10, 1e-12, err_msg=name)
        assert found[name].shape == value.shape


@pytest.mark.parametrize("kind", ["Table", "Parquet", "ArrayFiles", "Function", "Concat", "subset"])
def test_vectors_and_numbers(kind, tmp_path):
    action = RNG.normal(size=(700, 5)).astype(np.float32)
    columns = {"action": action, "steps": RNG.normal(size=(700, 4, 2)), "n": np.arange(700)}
    source = sources.Table(columns)
    if kind == "Parquet":
        table = pa.table({name: values.tolist() for name, values in columns.items()})
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=90)
        source = sources.Parquet(tmp_path / "a.parquet").subset(RNG.permutation(700))
    elif kind == "ArrayFiles":
        source = sources.ArrayFiles(columns)
    elif kind == "Function":
        source = sources.Function(
            lambda n: {k: torch.tensor(v[n]) for k, v in columns.items()}, 700
        )
    elif kind == "Concat":
        source = sources.Concat(source.split([0.3, 0.7]))
    elif kind == "subset":
        source = source.subset(range(5, 300))
        columns = {name: values[5:300] for name, values in columns.items()}
    found = source.statistics(list(columns))
    assert_as_numpy(found["action"], columns["action"])
    assert_as_numpy(found["steps"], columns["steps"].reshape(-1, 2))
    assert_as_numpy(found["n"], columns["n"][:, None])


def test_a_large_offset_a_constant_and_missing_values():
    values = np.stack([1e9 + RNG.normal(size=500), np.full(500, 0.1), RNG.normal(size=500)], 1)
    values[RNG.random(500) < 0.9, 2] = np.nan
    with_infinity = np.vstack([values, [np.inf, -np.inf, np.nan]])
    source = sources.Table({"state": with_infinity, "gone": np.full(501, np.nan)})
    found, gone = source.statistics(["state", "gone"]).values()
    np.testing.assert_allclose(found["std"], np.nanstd(values - [1e9, 0.1, 0], 0), 1e-7)
    assert found["mean"][1] == 0.1 and found["std"][1] == 0
    assert_as_numpy({name: own[2:] for name, own in found.items()}, values[:, 2:])
    assert gone.pop("count") == 0 and np.isnan(list(gone.values())).all()

    step = T.Normalize(found["mean"], found["std"], field="state")
    assert step({"state": values}, RNG)["state"][:, 1].tolist() == [0] * 500
    rows = [{"x": [1, None]}, {"x": None}, {"x": [3.0, 5]}]
    assert_as_numpy(of_rows(rows).statistics("x")["x"], [[1, np.nan], [3, 5]])


@pytest.mark.parametrize("order", ["random", "sorted", "periodic"])
def test_quantiles_of_many_values_are_within_their_bound(order, monkeypatch):
    monkeypatch.setattr(summary, "_MOST_CAPACITY", 1024)
    count = 200_000
    ranks = {
        "random": RNG.permutation(count),
        "sorted": np.arange(count),
        "periodic": np.arange(count).reshape(16, -1).T.ravel(),
    }[order]
    found = sources.Table({"x": ranks}).statistics("x")["x"]
    errors = [abs(found[name][0] - share * (count - 1)) for name, share in SHARES.items()]
    assert 0 < max(errors) < count * np.log2(2 * count / 1024) / 1024


def test_cores_reads_and_other_fields_change_no_bit(monkeypatch):
    monkeypatch.setattr(summary, "_MOST_CAPACITY", 256)
    monkeypatch.setattr(cache.Entries, "of", lambda *_: None)
    source = sources.Table({"x": RNG.lognormal(size=(40_000, 3)), "y": np.ones((40_000, 9))})
    results = set()
    for threads, size, fields in [(1, 1 << 20, "x"), (2, 9000, ["y", "x"]), (7, 5000, "x")]:
        monkeypatch.setattr(measuring, "thread_count", lambda threads=threads: threads)
        monkeypatch.setattr(measuring, "_BYTES_A_READ", size)
        results.add(np.array(list(source.statistics(fields)["x"].values())).tobytes())
    assert len(results) == 1


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(summary, "_MOST_CAPACITY", 1024)
    monkeypatch.setattr(measuring, "_BYTES_A_READ", 1 << 18)
    source = sources.Function(lambda n: {"points": np.full((2000, 3), float(n))}, 200)
    source.subset([0]).statistics("points")
    tracemalloc.start()
    assert source.statistics("points")["points"]["count"].tolist() == [400_000] * 3
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 9.6e6 / 3


def test_a_users_code_stays_in_the_calling_thread():
    threads = set()
    source = sources.Function(lambda n: threads.add(threading.get_ident()) or {"x": n}, 200)
    assert source.statistics("x")["x"]["mean"] == 99.5
    assert threads == {threading.get_ident()}


def test_photos_are_scaled_as_normalize_expects(photos):
    found = photos.statistics("image")["image"]
    pixels = [np.asarray(Image.open(path)).reshape(-1, 3) for path in photos.paths]
    assert_as_numpy(found, np.concatenate(pixels) / 255)
    steps = [T.Decode(), T.Normalize(found["mean"], found["std"])]
    planes = torch.cat([b["image"][0].flatten(1) for b in loader(photos, 1, transform=steps)], 1)
    assert planes.mean(1).abs().max() < 1e-4 and (planes.std(1) - 1).abs().max() < 1e-4


@pytest.mark.parametrize("form", ["file", "Pillow", "HWC", "CHW", "uint16", "float", "cameras"])
def test_images_in_every_form(form):
    pixels = np.array([photo(20, 24, seed) for seed in range(4)])
    change = {
        "file": lambda image: {"bytes": encode(Image.fromarray(image), "PNG"), "path": None},
        "Pillow": Image.fromarray,
        "HWC": np.asarray,
        "CHW": lambda image: torch.tensor(image).permute(2, 0, 1),
        "uint16": lambda image: image.astype(np.uint16) * 257 if image[0, 0, 0] % 2 else image,
        "float": lambda image: image / 255,
        "cameras": lambda image: [image[None, :4], image[None, 4:]],
    }[form]
    name = "rgb" if form == "cameras" else "top"
    found = of_rows([{name: change(image)} for image in pixels]).statistics(name)[name]
    scaled = (pixels / 255).astype(np.float32) if form == "float" else pixels / 255
    assert_as_numpy(found, scaled.reshape(-1, 3))


def test_the_name_or_the_argument_tells_planes_from_vectors():
    values = RNG.normal(size=(3, 20, 24)).astype(np.float32)
    source = sources.Table({"depth": values, "x": values})
    assert_as_numpy(source.statistics("depth")["depth"], values.reshape(-1, 1))
    assert_as_numpy(source.statistics("x")["x"], values.reshape(-1, 24))
    assert_as_numpy(source.statistics("x", vectors=False)["x"], values.reshape(-1, 1))


@pytest.mark.parametrize("as_rows", [False, True])
def test_the_padding_of_windows_is_left_out(as_rows):
    is_pad = np.arange(4) >= RNG.integers(1, 5, (50, 1))
    columns = {"action": RNG.normal(size=(50, 4, 4)), "reward": RNG.normal(size=(50, 4))}
    columns["image"] = RNG.integers(0, 256, (50, 4, 5, 6, 3), np.uint8)
    source = sources.Table(columns | {f"{name}_is_pad": is_pad for name in columns})
    if as_rows:
        rows = [source[index] for index in range(50)]
        files = [Axis(encode(Image.fromarray(f), "PNG") for f in row["image"]) for row in rows]
        source = of_rows([{**row, "image": own} for row, own in zip(rows, files, strict=True)])
    found = source.statistics(list(columns))
    assert_as_numpy(found["action"], columns["action"][~is_pad])
    assert_as_numpy(found["reward"], columns["reward"][~is_pad][:, None])
    assert_as_numpy(found["image"], columns["image"][~is_pad].reshape(-1, 3) / 255)


def test_errors_name_their_cause():
    rows = [{"x": [1.0] * (2 + (n == 70)), "s": "a", "image": encode(photo())} for n in range(80)]
    rows[50]["image"] = b"nothing"
    source = of_rows(rows)
    with pytest.raises(ArgumentError, match="no field 'y'"):
        source.statistics("y")
    with pytest.raises(ArgumentError, match="holds a string"):
        source.statistics("s")
    with pytest.raises(SampleError, match=r"70.*3 components, but earlier values have 2"):
        source.statistics("x")
    with pytest.raises(SampleError, match=r"50.*no image"):
        source.statistics("image")


def test_the_cache_serves_other_processes(tmp_path, passes, cached):
    pq.write_table(pa.table({"x": [1.0, 2, 6], "y": [1, 1, 1]}), tmp_path / "a.parquet")
    np.save(tmp_path / "b.npy", np.arange(5.0))
    code = f"""if True:
        from raydl import sources
        table = sources.Parquet({str(tmp_path / "a.parquet")!r})
        arrays = sources.ArrayFiles({{"x": {str(tmp_path / "b.npy")!r}}})
        means = [each.statistics("x")["x"]["mean"].item() for each in (table, arrays)]
    """
    settled(sources.ArrayFiles({"x": tmp_path / "b.npy"}))
    run_script(code)
    names = {}
    exec(code, names)
    assert names["means"] == [3, 2] and not passes
    assert list(names["table"].statistics(["y", "x"])) == ["y", "x"]
    assert passes == [["y"]]
    for path in cached():
        path.write_bytes(path.read_bytes()[:-9])
    assert names["table"].statistics("x")["x"]["mean"] == 3


def test_no_change_goes_unnoticed(tmp_path, passes):
    def mean(source, field="x"):
        found = settled(source).statistics(field)[field]["mean"][0]
        count = len(passes)
        assert source.statistics(field)[field]["mean"][0] == found and len(passes) == count
        return found

    def rewrite(path, write):
        before = path.stat()
        write(path)
        assert path.stat().st_size == before.st_size
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": [1.0, 3, None]}), path)
    assert mean(sources.Parquet(path)) == 2
    assert mean(sources.Parquet(path, fill_null={"x": 5})) == 3
    assert mean(sources.Parquet(path, fill_null={"x": 8})) == 4
    assert mean(sources.Parquet(path, filter=pc.field("x") > 2)) == 3
    assert [mean(sources.Parquet(path).subset([row])) for row in (0, 1)] == [1, 3]
    rewrite(path, lambda path: pq.write_table(pa.table({"x": [1.0, 7, None]}), path))
    assert mean(sources.Parquet(path)) == 4

    values = np.zeros(100_000)
    assert mean(sources.Table({"x": values})) == 0
    values[54_321] = 100_000
    assert mean(sources.Table({"x": values})) == pytest.approx(1)

    (tmp_path / "photos").mkdir()
    image = tmp_path / "photos" / "a.bmp"
    Image.new("RGB", (4, 4)).save(image)
    named = sources.Table({"name": ["a"]}, files={"image": f"{image.parent}/{{name}}.bmp"})
    assert mean(named, "image") == mean(sources.ImageFolder(image.parent), "image") == 0
    rewrite(image, Image.new("RGB", (4, 4), "white").save)
    assert mean(named, "image") == mean(sources.ImageFolder(image.parent), "image") == 1


def test_a_users_code_is_never_cached(cached):
    class Numbers(sources.Source):
        fingerprint = "always the same"
        value = 1

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return (self.value, index)

    source = Numbers()
    assert source.statistics(0)[0]["mean"] == 1
    source.value = 2
    assert source.statistics(0)[0]["mean"] == source.subset([1]).statistics(0)[0]["mean"] == 2
    assert not cached()


def test_a_stored_entry_still_opens(passes):
    values = np.arange(12.0).reshape(6, 2) ** 2
    source = sources.Table({"x": values})
    path = cache.Entries.of(data_of(source), None).path_of("x")
    path.parent.mkdir(parents=True)
    shutil.copy(REPOSITORY / "tests" / "fixtures" / "statistics_v1.npz", path)
    assert_as_numpy(source.statistics("x")["x"], values)
    assert not passes
