"""Tar and TFRecord files, their parsers and their cached indexes."""

import gzip
import io
import os
import pickle
import random
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import raydl
from raydl import sources
from raydl.formats.tfrecord import framing
from raydl.imaging.encoded import read_header
from raydl.sources import tfrecord
from raydl.storage import index_cache
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.support import REPOSITORY, encode, loader, photo

RECORDS = [{"n": (n, "int"), "text": (b"x" * n, "byte")} for n in range(5)]
MEMBERS = [{"cls": n, "txt": "x" * n} for n in range(5)]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "raydl" / "indexes"


def test_members_are_decoded_by_extension(tmp_path):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    sample = {
        "cls": 7,
        "txt": "é",
        "json": {"a": [1]},
        "depth.npy": array,
        "JPG": b"raw",
        "pkl": pickle.dumps([1]),
    }
    source = sources.WebDataset(write_tar(tmp_path / "a.tar", [sample]))
    found = source[0]
    assert np.array_equal(found.pop("depth.npy"), array) and source.column("__key__") == ["000000"]
    assert found.pop("pkl").startswith(b"\x80")  # Still a pickle.
    assert found == {"cls": 7, "txt": "é", "json": {"a": [1]}, "jpg": b"raw"}


def test_arrays_are_never_unpickled_nor_taken_at_their_word(tmp_path):
    pickled, huge = io.BytesIO(), io.BytesIO()
    np.save(pickled, np.array([{}], object))
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(huge, header)
    members = [{"npy": pickled.getvalue()}, {"npy": huge.getvalue()}]
    source = sources.WebDataset(write_tar(tmp_path / "a.tar", members))
    for index, message in enumerate(["pickled", "smaller than requested"]):
        with pytest.raises(
            raydl.SampleError, match=f"a.tar.*00000{index}.npy at offset.*{message}"
        ):
            source[index]


@pytest.mark.parametrize("style", ["gnu", "pax"])
def test_a_folder_packed_with_tar(tmp_path, style):
    folder = tmp_path / "data" / ("long.name" * 14)
    folder.mkdir(parents=True)
    names = ["b.txt", "a.cls", "._a.txt", "README.md", "a.txt", "LICENSE"]
    for name in names:
        (folder / name).write_text(f"{len(name)}\n")
    os.link(folder / "a.cls", folder / "b.cls")
    order = [f"./{folder.name}/{name}" for name in [*names, "b.cls"]]
    subprocess.run(
        ["tar", "-cf", "../a.tar", f"--format={style}", *order], cwd=folder.parent, check=True
    )
    assert list(sources.WebDataset(tmp_path / "a.tar")) == [{"cls": 5, "txt": "5\n"}] * 2


def test_features_are_lists_unless_typed(tmp_path):
    record = {
        "id": (-(2**62), "int"),
        "box": ([1, 2, 3, 4], "float"),
        "name": ("é".encode(), "byte"),
    }
    steps = {
        "ids": ([[1, 2], [3, 4]], "int"),
        "uneven": ([[0.5], []], "float"),
        "one": ([[5], [6]], "int"),
    }
    path = write_tfrecord(tmp_path / "a.tfrecord", [record], [steps])
    plain = sources.TFRecord(path)[0]
    assert (plain["id"].tolist(), plain["name"]) == ([-(2**62)], ["é".encode()])
    assert plain["box"].dtype == np.float32 and plain["ids"].tolist() == [[1, 2], [3, 4]]
    assert [step.tolist() for step in plain["uneven"]] == [[0.5], []]
    assert list(sources.TFRecord(path, ["name", "id"])[0]) == ["name", "id"]

    types = {"id": pa.int64(), "name": pa.string(), "box": pa.list_(pa.list_(pa.float64(), 2))}
    typed = sources.TFRecord(path, {**types, "one": pa.list_(pa.int32())})[0]
    assert (typed["id"], typed["name"], typed["box"].tolist()) == (-(2**62), "é", [[1, 2], [3, 4]])
    assert typed["one"].dtype == np.int32 and typed["one"].tolist() == [5, 6]
    for columns, message in [
        ({"box": pa.float32()}, "'box' does not fit float: it has 4 values"),
        ({"id": pa.int32()}, "would change"),
        ({"name": pa.int64()}, "it holds bytes"),
        (["nothing"], "no feature 'nothing', only 'box', 'id'"),
        ({"id": int}, "must be an Arrow"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            sources.TFRecord(path, columns)


def test_checksums_are_verified(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", RECORDS)
    path.write_bytes(path.read_bytes().replace(b"xxxx", b"xxyx"))
    source = sources.TFRecord(path)
    assert source[3]["text"] == [b"xxx"]
    with pytest.raises(raydl.SampleError, match=r"Sample 4 .*a.tfrecord.*offset \d+: its checksum"):
        source[4]


def test_cut_and_compressed_files_are_refused(tmp_path):
    tar, record = (
        write_tar(tmp_path / "a.tar", MEMBERS),
        write_tfrecord(tmp_path / "a.rec", RECORDS),
    )
    with tarfile.open(tar) as archive:
        last = archive.getmembers()[-1]
    huge = tarfile.TarInfo("0.cls")
    huge.size = 1 << 60
    length = struct.pack("<Q", 1 << 60)
    whole_tar, whole_record = tar.read_bytes(), record.read_bytes()
    for build, data, message in [
        (sources.WebDataset, whole_tar[: last.offset_data + 1], f"offset {last.offset}"),
        (sources.WebDataset, whole_tar[: last.offset], f"offset {last.offset}"),
        (sources.WebDataset, huge.tobuf(tarfile.GNU_FORMAT), f"claims {1 << 60} bytes"),
        (sources.WebDataset, gzip.compress(whole_tar), "gzip.*Stream"),
        (sources.WebDataset, whole_record, "no tar file at offset 0"),
        (sources.TFRecord, whole_record[:-1], r"cut off: the record at offset \d+"),
        (
            sources.TFRecord,
            length + struct.pack("<I", framing.checksum(length)),
            f"claims {1 << 60}",
        ),
        (sources.TFRecord, gzip.compress(whole_record), "gzip.*Stream"),
        (sources.TFRecord, whole_tar, "no TFRecord file: offset 0"),
        (sources.TFRecord, b"", "no samples"),
    ]:
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(raydl.RaydlError, match=message) as caught:
            build(tmp_path / "bad")
        assert str(tmp_path / "bad") in str(caught.value)


def mutations(data, count):
    chance = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(changed) + 1)
            new = chance.choice([chance.randbytes(1), b"\xff" * 4, b"\0" * 4, b""])
            changed[at : at + chance.choice([len(new), len(new), 7, len(data)])] = new
        yield bytes(changed)


@pytest.mark.filterwarnings("ignore:.*0 bytes")
@pytest.mark.parametrize("kind", ["tar", "tfrecord", "parquet"])
def test_fuzzed_files_give_samples_or_raydl_s_errors(tmp_path, kind):
    build, write, content = {
        "tar": (sources.WebDataset, write_tar, [{"cls": 1, "json": [1], "npy": np.ones(2)}] * 2),
        "tfrecord": (sources.TFRecord, write_tfrecord, RECORDS),
        "parquet": (sources.Parquet, write_parquet, {"n": range(5), "ids": [[1]] * 5}),
    }[kind]
    original = write(tmp_path / "original", content)
    expected, refused = repr(list(build(original))), 0
    for number, data in enumerate(mutations(original.read_bytes(), 400)):
        (tmp_path / str(number)).write_bytes(data)
        try:
            found = repr(list(build(tmp_path / str(number))))
        except raydl.RaydlError:
            refused += 1
        else:  # Only TFRecord has checksums over its data.
            assert kind != "tfrecord" or expected.startswith(found[:-1])
    assert refused > 100


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_fuzzed_image_headers():
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6
    sizes = set()
    for data in mutations(encode(photo(8, 8), exif=exif), 3000):
        try:
            header = read_header(data)
        except raydl.RaydlError:
            continue
        assert min(header.size) > 0 and 1 <= header.orientation <= 8
        sizes.add(header.size)
    assert (8, 8) in sizes and len(sizes) > 1


def test_an_index_is_cached_and_rebuilt_when_stale_or_damaged(tmp_path, cache, monkeypatch):
    scans, scan = [], tfrecord.scan
    monkeypatch.setattr(tfrecord, "scan", lambda *given: scans.append(1) or scan(*given))
    path = write_tfrecord(tmp_path / "a.tfrecord", RECORDS)

    def opened():
        return [sample["n"].item() for sample in sources.TFRecord(path)], len(scans)

    assert opened() == opened() == ([0, 1, 2, 3, 4], 1)
    (index,) = cache.iterdir()
    assert list(tmp_path.iterdir()) == [path]
    write_tfrecord(path, RECORDS[::-1])  # The same size.
    os.utime(path, ns=(5, 5))
    assert opened() == ([4, 3, 2, 1, 0], 2)
    flipped = bytearray(index.read_bytes())
    flipped[200] ^= 1
    for count, damaged in enumerate([flipped, flipped[:100], pickle.dumps([])], 3):
        index.write_bytes(damaged)
        assert opened() == opened() == ([4, 3, 2, 1, 0], count)
    monkeypatch.setattr(index_cache, "FORMAT_VERSION", 2)
    assert opened()[1] == 6

    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    with pytest.warns(raydl.RaydlWarning, match="XDG_CACHE_HOME"):
        assert opened()[0] == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("kind", ["tar", "tfrecord"])
def test_indexes_of_format_1_still_open(tmp_path, monkeypatch, kind):
    fixtures = REPOSITORY / "tests" / "fixtures"
    path = shutil.copy(fixtures / f"sample.{kind}", tmp_path)
    os.utime(path, ns=(1, 1))
    stored = shutil.copy(fixtures / f"index_v1.{kind}.npz", tmp_path)
    monkeypatch.setattr(index_cache, "cache_path", lambda *_: Path(stored))
    if kind == "tar":  # It may lack samples that a scan finds now, so it is rebuilt, once.
        assert len(sources.WebDataset(path)) == 5
        assert Path(stored).read_bytes() != (fixtures / "index_v1.tar.npz").read_bytes()
    monkeypatch.setattr(index_cache, "RangeFile", None)  # Scanning would fail.
    source = (
        sources.WebDataset(path) if kind == "tar" else sources.TFRecord(path, {"n": pa.int64()})
    )
    assert source.column("cls" if kind == "tar" else "n").tolist() == [0, 1, 2, 3, 4]


def test_a_file_that_changes_after_indexing_is_named(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", RECORDS)
    made = loader(sources.TFRecord(path), 2)
    write_tfrecord(path, RECORDS[:3])
    with pytest.raises(raydl.RaydlError, match="a.tfrecord has changed"):
        list(made)
    path.unlink()
    with pytest.raises(raydl.RaydlError, match="a.tfrecord does not exist"):
        list(made)
