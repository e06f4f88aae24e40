import gzip

import numpy as np
import pytest
import torch
from pyarrow import fs

import raydl
from raydl import sources
from tests.helpers.support import check_resumes_anywhere, loader


def windows(source):
    return [source[index]["input_ids"].tolist() for index in range(len(source))]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64", ">u2"])
@pytest.mark.parametrize("filesystem", [None, fs.LocalFileSystem()], ids=["mapped", "by range"])
def test_consecutive_windows_of_each_file(tmp_path, dtype, filesystem):
    top = np.iinfo(dtype).max
    tokens = (top - np.arange(23)).astype(dtype)
    tokens[:10].tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", tokens[10:22].reshape(2, 6))
    tokens[22:].tofile(tmp_path / "c.npy")  # Raw, despite its name.
    (tmp_path / "d.bin").touch()
    (tmp_path / "a.idx").write_bytes(b"an index")
    source = sources.Tokens(tmp_path, 4, dtype, filesystem=filesystem)
    expected = [tokens[at : at + 4].tolist() for at in (0, 4, 10, 14, 18)]
    assert windows(source) == expected
    (batch,) = loader(source, 5)
    assert batch["input_ids"].dtype == torch.int64
    assert batch["input_ids"].tolist() == [expected[index] for index in batch.indices]


def test_headers_give_the_dtype(tmp_path):
    np.save(tmp_path / "a.npy", np.array([70_000, 1], np.uint32))
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 2
    (tmp_path / "b.bin").write_bytes(header.tobytes() + np.array([50256, 2], "<u2").tobytes())
    assert windows(sources.Tokens(tmp_path, 2)) == [[70_000, 1], [50256, 2]]


def test_it_resumes_anywhere_and_notices_another_length_or_file(tmp_path):
    np.arange(400, dtype=np.uint16).tofile(tmp_path / "a.bin")
    build = lambda *given: loader(sources.Tokens(tmp_path, *given or (8, torch.uint16)), 8)  # noqa: E731
    check_resumes_anywhere(build, 9)
    with pytest.raises(raydl.StateMismatchError, match="content was uint16 and is now int16"):
        build(8, "int16").load_state_dict(build().state_dict())
    batches = iter(build())
    next(batches)
    (tmp_path / "a.bin").write_bytes(b"")
    with pytest.raises(raydl.errors.FileChangedError):
        list(batches)


def test_files_that_hold_no_tokens(tmp_path):
    np.save(tmp_path / "floats.npy", np.ones(8, np.float32))
    np.save(tmp_path / "objects.npy", np.array([[1], None], object))
    np.save(tmp_path / "columns.npy", np.ones((2, 4), np.uint16).T)
    np.save(tmp_path / "good.npy", np.ones(8, np.uint16))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-2])
    (tmp_path / "head.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:20])
    (tmp_path / "odd.bin").write_bytes(bytes(9))
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(64)))
    for name, length, dtype, message in [
        ("floats.npy", 2, None, "holds float32"),
        ("objects.npy", 2, None, "holds object"),
        ("columns.npy", 2, None, "Fortran"),
        ("cut.npy", 2, None, "cut off"),
        ("head.npy", 2, None, "header that cannot be read"),
        ("good.npy", 2, "uint32", "says that it holds uint16"),
        ("good.npy", 9, None, "more than 8 tokens"),
        ("odd.bin", 2, None, "Pass dtype="),
        ("odd.bin", 2, "uint16", "does not hold uint16"),
        ("odd.bin", 2, "float32", "integer type"),
        ("a.bin.gz", 2, "uint16", "compressed with gzip"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            sources.Tokens(tmp_path / name, length, dtype)
