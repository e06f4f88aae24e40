import pickle
import shutil
import sys

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import zarr
from pyarrow import fs

import raydl
from raydl import samplers, sources
from raydl.errors import (
    ArgumentError,
    DataError,
    FileChangedError,
    MissingExtraError,
    MissingFileError,
    SampleError,
)
from raydl.formats.arrays import hdf5
from raydl.sources.array_files import field
from tests.helpers.support import check_resumes_anywhere, loader, state_after_a_step
from tests.helpers.their_writers import plain, unpack

CHANCE = np.random.default_rng(0)
X = CHANCE.random((40, 3, 2), np.float32)
Y = np.arange(40)
HAS_ZARR_3 = not zarr.__version__.startswith("2.")
everywhere = pytest.mark.parametrize(
    "filesystem", [None, fs.LocalFileSystem()], ids=["local", "by range"]
)


def assert_holds(source, expected, **options):
    """In a shuffled epoch, by index and by column."""
    seen = []
    for batch in loader(source, 10, **options):
        indices = batch.indices.numpy()
        seen += indices.tolist()
        assert list(batch) == list(expected)
        for name, values in expected.items():
            np.testing.assert_array_equal(batch[name], np.asarray(values)[indices])
    assert sorted(seen) == list(range(len(source))) != seen
    for name, values in expected.items():
        np.testing.assert_array_equal(source[-1][name], values[-1])
        np.testing.assert_array_equal(source.column(name), values)
        if values.dtype.kind in "biufc":
            assert source[0][name].dtype.name == values.dtype.name


def write_hdf5(path, chunks=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            options = chunks and {"chunks": (chunks, *values.shape[1:]), "compression": "gzip"}
            file.create_dataset(name, data=values, **options or {})
    return path


def write_zarr(path, **arrays):
    group = zarr.open_group(str(path), mode="w")
    create = group.create_array if HAS_ZARR_3 else group.create_dataset
    for name, values in arrays.items():
        create(name, shape=values.shape, dtype=values.dtype, chunks=(8, *values.shape[1:]))
        group[name][:] = values
    return path


@everywhere
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_files_are_shards_or_fields(tmp_path, filesystem, version):
    forms = [X[:13], np.empty(0), X[13:30].astype(">f4"), X[30:]]
    for number, values in enumerate(forms):
        with open(tmp_path / f"x-{number}.npy", "wb") as file:
            np.lib.format.write_array(file, values, version)
    np.save(tmp_path / "y.npy", Y.astype(np.uint8))
    np.save(tmp_path / "z.npy", np.asfortranarray(X))
    assert_holds(sources.ArrayFiles(tmp_path / "x-*", filesystem=filesystem), {"array": X})
    paths = {"x": tmp_path / "x-*", "y": tmp_path / "y.npy", "z": tmp_path / "z.npy"}
    expected = {"x": X, "y": Y.astype(np.uint8), "z": X}
    assert_holds(sources.ArrayFiles(paths, filesystem=filesystem), expected)


def test_remote_rows_are_fetched_alone_or_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr(field, "_MOST_BYTES_KEPT", 0)
    np.save(tmp_path / "x.npy", X)
    source = sources.ArrayFiles(tmp_path, {"x": "array"}, filesystem=fs.LocalFileSystem())
    for sampler in (None, samplers.Blocks()):
        assert_holds(source, {"x": X}, sampler=sampler)


def test_records_text_and_times(tmp_path):
    records = np.zeros(4, [("é猫", "i2"), ("name", "U3"), ("at", "M8[s]"), ("xy", "f4", 2)])
    records[2] = 5, "abc", 60, (1, 2)
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "a.npy", records)
    expected = {"é猫": ["int16", 5], "name": "abc", "at": 60, "xy": ["float32", [1, 2]]}
    assert plain(sources.ArrayFiles(tmp_path)[2]) == {"array": expected}


@everywhere
def test_safetensors(tmp_path, filesystem):
    dtypes = ["bool", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64"]
    tensors = {name: torch.tensor(X * 9).to(getattr(torch, name)) for name in dtypes}
    for number, rows in enumerate([slice(25), slice(0), slice(25, 40)]):
        own = {name: values[rows].clone() for name, values in tensors.items()}
        own["version"] = torch.tensor(3)
        safetensors.torch.save_file(own, tmp_path / f"{number}.safetensors", {"by": "a test"})
    for batch in loader(sources.ArrayFiles(tmp_path, filesystem=filesystem), 20):
        assert sorted(batch) == sorted(dtypes)
        for name, values in tensors.items():
            assert batch[name].dtype == values.dtype
            assert batch[name].tolist() == [values[index].tolist() for index in batch.indices]


@everywhere
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_hdf5_in_all_layouts(tmp_path, filesystem, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        file["flat"] = X.astype(">f4")
        file["flag"] = Y % 2 == 0
        file.create_dataset("gzip", data=X, chunks=(6, 2, 1), compression="gzip", shuffle=True)
        file.create_dataset("in/lzf", data=Y, chunks=9, compression="lzf", fletcher32=True)
        file.create_dataset("sparse", (40,), "f8", chunks=8, fillvalue=np.nan)[10] = 1
        file.create_dataset("unwritten", (40, 2), "i4", fillvalue=7)
        file["text"] = [f"é{number}" for number in Y]
        file["version"] = 3
        names = ["flag", "flat", "gzip", "in/lzf", "sparse", "unwritten"]
        expected = {name: file[name][:] for name in names} | {"text": file["text"].asstr()[:]}
    source = sources.ArrayFiles(tmp_path, filesystem=filesystem)
    assert_holds(pickle.loads(pickle.dumps(source)), dict(sorted(expected.items())))
    flat = sources.ArrayFiles(tmp_path, {"x": "/flat"}, filesystem=filesystem)
    assert_holds(flat, {"x": X})


def test_hdf5_rows_of_varying_length(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        tokens = file.create_dataset("input_ids", (3,), h5py.vlen_dtype("i4"))
        tokens[0], tokens[2] = [1, 2], [3]
    (batch,) = loader(sources.Pack(sources.ArrayFiles(tmp_path), 3), 1)
    assert sorted(batch["input_ids"][0].tolist()) == [1, 2, 3]


@everywhere
def test_zarr(tmp_path, filesystem):
    expected = unpack(tmp_path)["zarr"]
    old = sources.ArrayFiles(tmp_path / "old.zarr", list(expected), filesystem=filesystem)
    assert {name: plain(old.column(name)) for name in expected} == expected
    blosc = tmp_path / "old.zarr/x/0.0"
    blosc.write_bytes(blosc.read_bytes()[:-9])
    with pytest.raises(SampleError, match=r"x/0\.0 is cut off"):
        sources.ArrayFiles(tmp_path / "old.zarr", "x", filesystem=filesystem)[0]
    with pytest.raises(ArgumentError, match=r"'objects' in .* holds pickles"):
        sources.ArrayFiles(tmp_path / "old.zarr", filesystem=filesystem)

    sparse = np.where(Y < 24, 0, Y)  # Its first chunks have no files.
    write_zarr(tmp_path / "all/train-0.zarr", x=X[:30], y=sparse[:30])
    write_zarr(tmp_path / "all/train-1.zarr", x=X[30:], y=sparse[30:])
    write_zarr(tmp_path / "all/test.zarr", x=X[:5], y=Y[:5])
    source = sources.ArrayFiles(tmp_path / "all", split="train", filesystem=filesystem)
    assert_holds(pickle.loads(pickle.dumps(source)), {"x": X, "y": sparse})
    assert len(sources.ArrayFiles(tmp_path / "all/train-*.zarr", filesystem=filesystem)) == 40
    assert len(sources.ArrayFiles(tmp_path / "all/test.zarr/x", filesystem=filesystem)) == 5
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.ArrayFiles(tmp_path / "all")
    if HAS_ZARR_3:
        zarr.create_array(tmp_path / "sharded", data=X, chunks=(4, 3, 2), shards=(16, 3, 2))
        assert_holds(sources.ArrayFiles(tmp_path / "sharded", filesystem=filesystem), {"array": X})


def test_open_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    group = zarr.open_group(str(write_zarr(tmp_path / "a.zarr", x=X, y=Y)), mode="r")
    assert_holds(sources.ArrayFiles(group), {"x": X, "y": Y})
    with h5py.File(write_hdf5(tmp_path / "a.h5", 8, x=X, y=Y)) as file:
        assert_holds(sources.ArrayFiles(file, "y"), {"y": Y})
        given = {"a": file["x"], "b": np.load(tmp_path / "x.npy", "r"), "c": torch.tensor(X)}
        source = sources.ArrayFiles(given | {"d": tmp_path / "x.npy", "y": list(range(40))})
        assert_holds(pickle.loads(pickle.dumps(source)), dict.fromkeys("abcd", X) | {"y": Y})
    state = loader(sources.ArrayFiles(X), 4).state_dict()
    loader(sources.ArrayFiles(X.copy()), 4).load_state_dict(state)
    with pytest.raises(raydl.StateMismatchError):
        loader(sources.ArrayFiles(X[::-1]), 4).load_state_dict(state)


@pytest.mark.parametrize("other_chunks", [24, 64])
def test_each_chunk_is_read_about_once_an_epoch(tmp_path, other_chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, rows in {"x": 16, "y": other_chunks}.items():
            values = CHANCE.random((4800, 16))
            file.create_dataset(name, data=values, chunks=(rows, 16), compression="lzf")
    batches = loader(sources.ArrayFiles(tmp_path, filesystem=fs.LocalFileSystem()), 96)
    first, *_ = batches
    assert len(set((first.indices // 64).tolist())) > 8
    # It has also read ahead into the next epoch.
    assert 0.95 < batches.metrics()["bytes_read"] / (tmp_path / "a.h5").stat().st_size < 1.3


@pytest.mark.parametrize("kind", ["flat", "chunked", "zarr"])
def test_it_resumes_anywhere_and_knows_its_data(tmp_path, kind):
    def write(folder, x):
        folder.mkdir()
        for number, rows in enumerate([slice(24), slice(24, 40)]):
            if kind == "zarr":
                write_zarr(folder / f"{number}.zarr", x=x[rows])
            else:
                write_hdf5(folder / f"{number}.h5", 8 * (kind == "chunked"), x=x[rows])

    def build(name="a", **options):
        return loader(sources.ArrayFiles(tmp_path / name, **options), 8)

    write(tmp_path / "a", X)
    check_resumes_anywhere(build, 3, worlds=(2,))
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    build("moved", filesystem=fs.LocalFileSystem()).load_state_dict(state_after_a_step(build()))
    write(tmp_path / "other", X[::-1])
    with pytest.raises(raydl.StateMismatchError):
        build("other").load_state_dict(state_after_a_step(build()))
    batch = next(iter(build()))
    for index, (origin,) in zip(batch.indices.tolist(), build().origins(0, 0), strict=True):
        assert origin.file.startswith(f"{tmp_path}/a/{index // 24}.")
        assert origin.row == index % 24


def test_cut_and_changed_files_are_named(tmp_path):
    np.save(tmp_path / "a.npy", X)
    safetensors.torch.save_file({"x": torch.tensor(X)}, tmp_path / "a.safetensors")
    write_hdf5(tmp_path / "a.h5", 8, x=X)
    for file in tmp_path.iterdir():
        source = sources.ArrayFiles(file)
        whole = file.read_bytes()
        for size in (len(whole) - 1, 20):
            file.write_bytes(whole[:size])
            with pytest.raises(DataError, match=file.name):
                sources.ArrayFiles(file)
        with pytest.raises(FileChangedError, match=file.name):
            source[0]

    store = write_zarr(tmp_path / "a.zarr", y=Y + 1)
    first, second, *_ = sorted(store.glob("y/**/[0-9]"))
    first.write_bytes(first.read_bytes()[:-20])
    source = sources.ArrayFiles(store)
    with pytest.raises(SampleError, match=r"rows 0 to 7 of 'y' in .*a\.zarr"):
        source[3]
    second.unlink()  # zarr itself would give zeros.
    with pytest.raises(MissingFileError):
        source[9]


def test_arrays_that_do_not_fit_are_refused(tmp_path):
    for name, values in {"noisy": X, "clean": X, "y": Y, "short": Y[:9]}.items():
        np.save(tmp_path / f"{name}.npy", values)
    for name in ("images", "masks"):
        (tmp_path / "pairs" / name).mkdir(parents=True)
        np.save(tmp_path / "pairs" / name / "0.npy", X)
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    uneven = write_hdf5(tmp_path / "uneven.h5", x=X, classes=Y[:3])
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", h5py.VirtualLayout((4,), "f4"))
    for given, message in [
        (tmp_path / "[nc]*.npy", "may be different fields"),
        (tmp_path / "pairs", "may be different fields"),
        (tmp_path / "[ny]*.npy", r"y\.npy are int64 of shape \(\)"),
        ({"x": X, "y": tmp_path / "short.npy"}, r"40 rows, but .*short\.npy has 9"),
        (tmp_path / "objects.npy", "pickled"),
        (uneven, "has 3 rows, but 'x' in .* has 40.*fields="),
        ([uneven, write_hdf5(tmp_path / "b.h5", x=X)], r"b\.h5 has the arrays 'x', but"),
        ({"x": uneven}, "one array each"),
        (tmp_path / "virtual.h5", "lies in other files"),
        (X[:0], "no rows"),
    ]:
        with pytest.raises((ArgumentError, DataError), match=message):
            sources.ArrayFiles(given)
    with pytest.raises(ArgumentError, match=r"no array 'y' .* only 'classes', 'x'"):
        sources.ArrayFiles(uneven, "y")
    assert len(sources.ArrayFiles([tmp_path / "noisy.npy", tmp_path / "clean.npy"])) == 80


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    paths = {"hdf5": write_hdf5(tmp_path / "a.h5", x=X), "zarr": write_zarr(tmp_path / "b", x=X)}
    hdf5._library.cache_clear()
    for name in ("h5py", "zarr"):
        monkeypatch.setitem(sys.modules, name, None)
    for extra, path in paths.items():
        with pytest.raises(MissingExtraError, match=rf"raydl\[{extra}\]"):
            sources.ArrayFiles(path)


def test_other_arrays_beside_zarr_stores_are_not_passed_over(tmp_path):
    write_zarr(tmp_path / "a.zarr", x=X)
    np.save(tmp_path / "b.npy", X)
    with pytest.raises(ArgumentError, match=r"Zarr stores and other arrays, such as b\.npy"):
        sources.ArrayFiles(tmp_path)
    assert len(sources.ArrayFiles(tmp_path / "*.zarr")) == len(X)
