import gzip
import io
import pickle
import struct

import numpy as np
import pytest
import torch
from pyarrow import fs

import raydl
from raydl import sources
from raydl.errors import ArgumentError, DataError
from testbed import http
from tests.helpers.support import check_resumes_anywhere, loader


def windows(source):
    return [source[index]["input_ids"].tolist() for index in range(len(source))]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64", ">u2"])
@pytest.mark.parametrize("filesystem", [None, fs.LocalFileSystem()], ids=["mapped", "by range"])
def test_consecutive_windows_of_each_file(tmp_path, dtype, filesystem):
    top = min(np.iinfo(dtype).max, 1_000_000)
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


def text_like(vocabulary, count, seed=0):
    """Low IDs are the most frequent, as a byte-pair tokenizer gives them."""
    return (vocabulary ** np.random.default_rng(seed).random(count)).astype(np.int64) - 1


def write_indexed(prefix, documents, dtype, counts_documents=True):
    """Writes the two files of Megatron, or without a count of documents those of fairseq."""
    code = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(documents))
    body = lengths.tobytes() + offsets.tobytes()
    if counts_documents:
        head += struct.pack("<Q", len(documents) + 1)
        body += np.arange(len(documents) + 1, dtype="<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(head + body)
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".bin")


@pytest.mark.parametrize("filesystem", [None, fs.LocalFileSystem()], ids=["mapped", "by range"])
@pytest.mark.parametrize("counts_documents", [True, False], ids=["Megatron", "fairseq"])
@pytest.mark.parametrize(("dtype", "top"), [("int32", 100_000), ("uint16", 50_256), ("int64", 9)])
def test_an_index_gives_the_dtype(tmp_path, dtype, top, counts_documents, filesystem):
    path = write_indexed(tmp_path / "a_text_document", [[top, 1, 2], [3]], dtype, counts_documents)
    np.save(tmp_path / "a_text_document_train_indexmap_4ns_2sl_1s_doc_idx.npy", np.arange(4))
    for paths, stated in [(tmp_path, None), (path, None), (path, dtype)]:
        source = sources.Tokens(paths, 2, stated, filesystem=filesystem)
        assert windows(source) == [[top, 1], [2, 3]]
    with pytest.raises(ArgumentError, match=f"dtype is uint8, but .*idx says .* {dtype}"):
        sources.Tokens(path, 2, "uint8", filesystem=filesystem)


def test_an_index_that_does_not_fit_its_tokens(tmp_path):
    path = write_indexed(tmp_path / "a", [[1, 2, 3], [4]], "int32")
    index = path.with_suffix(".idx")
    with pytest.raises(DataError, match="Give the .bin file"):
        sources.Tokens(index, 2, "uint8")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(DataError, match="cut off.*states 4 tokens"):
        sources.Tokens(path, 2)
    index.write_bytes(index.read_bytes()[:40])
    with pytest.raises(DataError, match="a.idx is cut off"):
        sources.Tokens(path, 2)
    with pytest.raises(DataError, match="no integer type"):
        sources.Tokens(write_indexed(tmp_path / "b", [[1, 2]], "float32"), 2)


@pytest.mark.parametrize(
    ("vocabulary", "written", "stated", "advice"),
    [
        (50_257, "uint16", "uint32", "uint16"),
        (50_257, "uint16", "int32", "uint16"),
        (65, "uint16", "uint32", "uint16"),
        (200_000, "uint32", "int64", "uint32"),
        (200_000, "uint32", "uint16", "uint32"),
        (50_257, "int64", "int32", "int64"),
        (50_257, "uint16", "int16", "unsigned"),
    ],
)
def test_raw_tokens_of_another_dtype_are_refused(tmp_path, vocabulary, written, stated, advice):
    padding = np.zeros(4096, int)
    np.concatenate([padding, text_like(vocabulary, 20_000)]).astype(written).tofile(tmp_path / "a")
    with pytest.raises(ArgumentError, match=f"not seem to hold {stated}.*Try.*{advice}"):
        sources.Tokens(tmp_path / "a", 8, stated)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64"])
def test_raw_tokens_of_the_right_dtype_are_never_refused(tmp_path, dtype):
    top = np.iinfo(dtype).max
    files = [np.zeros(64, int), np.arange(200), np.arange(200).repeat(2)]
    files.append(np.stack([np.arange(100, 200) * (top > 255 and 99), [11] * 100], 1))  # 1,2,3
    for vocabulary in (5, 256, 32_000, 65_536, 128_256, 262_144, 10_000_000):
        if vocabulary <= top + 1:
            files += [text_like(vocabulary, count, count) for count in (16, 50, 1000, 20_000)]
            files.append(np.random.default_rng(0).integers(0, vocabulary, 1000))
    if dtype.startswith("int"):
        files.append(np.where(np.arange(500) % 3, -100, text_like(50_257, 500)))
    for number, tokens in enumerate(files):
        tokens.astype(dtype).tofile(tmp_path / f"{number}.bin")
        source = sources.Tokens(tmp_path / f"{number}.bin", tokens.size, dtype)
        assert windows(source) == [tokens.ravel().tolist()]


def test_other_formats_are_not_read_as_tokens(tmp_path):
    tokens = np.arange(100, dtype=np.uint16)
    saved = io.BytesIO()
    torch.save(torch.arange(100), saved)
    for content, message in [
        (b"LITPKDS" + struct.pack("<QBQ", 1, 8, 100) + tokens.tobytes(), 'LITPKDS.*"uint16".*=24'),
        (saved.getvalue(), "torch.save"),
        (pickle.dumps(tokens), "a pickle"),
        (gzip.compress(tokens.tobytes()), "gzip"),
        (struct.pack("<3I", 1, 12, 212) + tokens.tobytes(), "LitData"),
    ]:
        (tmp_path / "a.bin").write_bytes(content)
        for dtype in (None, "uint16"):
            with pytest.raises(DataError, match=message):
                sources.Tokens(tmp_path, 2, dtype)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([30] * 9 + [100], "73% of the tokens"),
        ([190] * 4, "47% of the tokens"),
        ([30] * 9 + [5000], "9 of the 10 files .* are shorter"),
    ],
)
def test_short_files_point_to_pack(tmp_path, counts, message):
    paths = [tmp_path / f"{number}.npy" for number in range(len(counts))]
    for path, count in zip(paths, counts, strict=True):
        np.save(path, np.ones(count, np.uint16))
    with pytest.raises(DataError, match=f"{message}.*Pack"):
        sources.Tokens(tmp_path, 100)
    documents = sources.Function(lambda i: {"input_ids": np.load(paths[i])}, len(paths))
    rows = loader(sources.Pack(documents, 100), 1)
    assert sum(int(batch["input_ids"].sum()) for batch in rows) > sum(counts) - 100


@pytest.mark.parametrize("counts", [[190], [1000, 1000, 5], [450] * 8, [100, 0, 0, 20, 20]])
def test_the_ends_of_long_files_are_no_error(tmp_path, counts):
    for number, count in enumerate(counts):
        np.save(tmp_path / f"{number}.npy", np.ones(count, np.uint16))
    assert len(sources.Tokens(tmp_path, 100)) == sum(count // 100 for count in counts)


def test_an_index_on_the_web_is_used_if_it_can_be_reached(tmp_path):
    write_indexed(tmp_path / "a", [[100_000, 1]], "int32")
    with http.Server(tmp_path) as server:
        assert windows(sources.Tokens(server.url("a.bin"), 2)) == [[100_000, 1]]
        server.signature = "only-for-the-tokens"
        signed = server.url(f"a.bin?Signature={server.signature}")
        assert windows(sources.Tokens(signed, 2, "int32")) == [[100_000, 1]]
