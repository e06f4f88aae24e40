import gzip
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pyarrow import fs

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, DataError, FileChangedError, PathError, SampleError
from raydl.formats.mds import shard
from testbed import http
from tests.helpers.support import check_resumes_anywhere, loader, state_after_a_step
from tests.helpers.their_writers import plain, unpack

CODECS = ["zstd", "gz", "bz2", "br", "snappy"]
UNEVEN = {"tokens": collate.List()}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder / "mds", unpack(folder)["mds"]


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written[0] / name, tmp_path / name)


def values(source):
    return [plain(source[index]) for index in range(len(source))]


def test_every_encoding_gives_what_mosaic_reads(written):
    root, expected = written
    source = sources.MDS(root / "encodings")

    def opened(file):
        return list(map(opened, file)) if isinstance(file, list) else Image.open(io.BytesIO(file))

    for index, theirs in enumerate(expected["encodings"]):
        ours = source[index]
        files = {name: opened(ours[name]) for name in ours if "jpeg" in name or "png" in name}
        assert plain(ours | files) == theirs

    images = ["jpeg", "png", "pil"]
    chosen = sources.MDS(root / "encodings", [*images, "uint8", "json", "ndarray:float32:2,3"])
    (batch,) = loader(chosen, 3, transform=T.Decode(images), collate={"json": collate.List()})
    assert {batch[name].shape for name in images} == {(3, 3, 4, 6)}
    assert batch["json"] == [expected["encodings"][index]["json"] for index in batch.indices]


@pytest.mark.parametrize("name", ["plain", *CODECS])
@pytest.mark.parametrize("filesystem", [None, fs.LocalFileSystem()], ids=["local", "by range"])
def test_a_shuffled_epoch_has_every_value(written, name, filesystem, monkeypatch):
    root, expected = written
    monkeypatch.setattr(shard, "_MOST_IN_MEMORY", 680)  # Some shards then go to temporary files.
    source = sources.MDS(root / name, filesystem=filesystem)
    assert values(source) == expected["plain"]
    seen = []
    for batch in loader(source, 10, collate=UNEVEN):
        seen += batch.indices.tolist()
        assert batch["id"].tolist() == batch.indices.tolist()
        assert batch["text"] == [expected["plain"][index]["text"] for index in batch.indices]
    assert sorted(seen) == list(range(60)) != seen


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_it_resumes_anywhere_and_after_a_move(written, copy_of, name):
    def build(path=written[0] / name):
        return loader(sources.MDS(path, ["id", "text"]), 8)

    check_resumes_anywhere(build, 4, worlds=(2,))
    build(copy_of(name)).load_state_dict(state_after_a_step(build()))
    (origin,) = build().origins(epoch=0, step=1)[0]
    assert "/shard.000" in origin.file
    packed = sources.Pack(sources.MDS(written[0] / name), 16, field="tokens")
    tokens = [batch["input_ids"][batch["segment_ids"] > 0] for batch in loader(packed, 1)]
    stored = [token for row in written[1]["plain"] for token in row["tokens"][1]]
    assert sorted(np.concatenate(tokens)) == sorted(stored)


def test_changed_data_is_refused(copy_of):
    folder = copy_of("plain")
    source = sources.MDS(folder, "id")
    state = state_after_a_step(loader(source, 8))
    first = folder / "shard.00000.mds"
    first.write_bytes(first.read_bytes().replace(b"abab", b"baba"))
    with pytest.raises(FileChangedError):
        source[0]
    with pytest.raises(raydl.StateMismatchError):
        loader(sources.MDS(folder, "id"), 8).load_state_dict(state)


def test_folders_of_folders(written, copy_of):
    root, expected = written
    merged = copy_of("merged")  # One of its three parts is empty.
    assert sorted(sources.MDS(merged).column("id")) == list(range(30))
    assert len(sources.MDS(merged, split="all")) == 30
    (merged / "index.json").unlink()
    assert values(sources.MDS(merged)) == expected["plain"][:30]
    assert values(sources.MDS(root / "splits", split="validation")) == expected["plain"][20:25]
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.MDS(root / "splits")
    with pytest.raises(DataError, match="no samples"):
        sources.MDS(merged / "1")
    with pytest.raises(DataError, match="has the columns"):
        sources.MDS([root / "plain", root / "encodings"])


def test_over_http(written):
    root, expected = written
    with http.Server(root) as server:
        for name in ("plain", "zstd"):
            assert values(sources.MDS(server.url(name))) == expected["plain"]


def test_mosaics_cache_keeps_only_the_decompressed_shards(copy_of):
    folder = copy_of("gz")
    before = [batch["id"].tolist() for batch in loader(sources.MDS(folder, "id"), 10)]
    for file in folder.glob("*.gz"):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
    min(folder.glob("*.gz")).unlink()
    assert [batch["id"].tolist() for batch in loader(sources.MDS(folder, "id"), 10)] == before


def test_pickles_and_other_formats_are_refused(written):
    root, _ = written
    with pytest.raises(ArgumentError, match=r"'object' holds pickles.*columns="):
        sources.MDS(root / "pickles")
    assert sources.MDS(root / "pickles", "id")[0] == {"id": 7}
    with pytest.raises(DataError, match=r"\['json'\]"):
        sources.MDS(root / "json")
    with pytest.raises(ArgumentError, match="no column 'ids'"):
        sources.MDS(root / "plain", "ids")


@pytest.mark.parametrize("name", ["plain", *CODECS])
def test_a_missing_cut_or_damaged_shard_is_named(copy_of, name):
    folder = copy_of(name)
    (file,) = folder.glob("shard.00001.*")
    whole = file.read_bytes()
    file.write_bytes(whole[:12] + bytes(len(whole) - 12))
    with pytest.raises(DataError, match=r"shard\.00001.* is damaged"):
        list(loader(sources.MDS(folder, "id"), 10))
    file.write_bytes(whole[:-1])
    with pytest.raises(DataError, match=r"shard\.00001.* is cut off"):
        sources.MDS(folder)
    file.unlink()
    with pytest.raises(PathError, match=r"shard\.00001"):
        sources.MDS(folder)


def test_an_index_that_does_not_fit_and_a_bad_record(copy_of):
    folder = copy_of("plain")
    first = folder / "shard.00000.mds"
    first.write_bytes(first.read_bytes().replace(b"abababab", b"ab\xffbabab", 1))
    source = sources.MDS(folder)
    with pytest.raises(SampleError, match=r"4.*shard\.00000.*cannot be decoded"):
        source[4]
    batches = loader(source, 10, collate=UNEVEN, on_error="replace", max_error_rate=0.5)
    assert {int(each) for batch in batches for each in batch["id"]} == set(range(60)) - {4}

    index = folder / "index.json"
    stated = json.loads(index.read_text())
    stated["shards"][2]["samples"] -= 1
    index.write_text(json.dumps(stated))
    with pytest.raises(DataError, match=r"shard\.00002.* of another dataset"):
        sources.MDS(folder)
    index.write_text(json.dumps(stated)[:-9])
    with pytest.raises(DataError, match=r"index\.json is cut off"):
        sources.MDS(folder)
