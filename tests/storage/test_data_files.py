"""Which files are data, and that they stay the files that they were."""

import io
import os
import tarfile

import fsspec
import pyarrow.fs
import pytest

import raydl
from raydl import samplers, sources
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.streams import numbers, stream
from tests.helpers.support import loader, write_photos


def write_members(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"7"))
    return path


def both(path):
    return lambda: sources.WebDataset(path), lambda: sources.Stream(path, shuffle_buffer=0)


def test_a_name_alone_does_not_make_data_a_document(tmp_path):
    names = ["cars.parquet", "license_plates.parquet", "readme_corpus.parquet", "t.parquet.gzip"]
    for number, name in enumerate(names):
        write_parquet(tmp_path / name, {"n": [number]})
    for name in ("README.md", "LICENSE", "_SUCCESS", "cars.parquet.crc", "dataset_info.json"):
        (tmp_path / name).write_text("{}")
    assert sources.Parquet(tmp_path).column("n").tolist() == [0, 1, 2, 3]
    assert numbers(stream(tmp_path)) == [0, 1, 2, 3]


def test_backups_are_left_out_and_doubts_are_named(tmp_path):
    for name in ("a.jsonl", "a.jsonl.bak", "a.jsonl.tmp", "a.jsonl~"):
        (tmp_path / name).write_text('{"n": 1}\n')
    assert numbers(stream(tmp_path)) == numbers(stream(tmp_path / "a*")) == [1]
    assert numbers(stream(tmp_path / "a.jsonl.bak")) == [1]
    (tmp_path / "b.json").write_text('{"n": 2}\n')
    with pytest.warns(raydl.RaydlWarning, match="b.json"):
        assert numbers(stream(tmp_path)) == [1]


def test_splits_are_not_merged_silently(tmp_path):
    for split in ("train", "test"):
        write_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet", {"n": [1]})
    for build in (sources.Parquet, stream):
        with pytest.warns(raydl.RaydlWarning, match="'test'.*'train'"):
            build(tmp_path)
    assert len(sources.Parquet(tmp_path / "data" / "train-*")) == 1


def test_a_dangling_link_is_an_error(tmp_path):
    write_photos(tmp_path / "photos", {"b": 1})
    (tmp_path / "photos" / "a").symlink_to(tmp_path / "gone")
    write_parquet(tmp_path / "rows" / "b.parquet", {"n": [1]})
    (tmp_path / "rows" / "a.parquet").symlink_to(tmp_path / "gone")
    for build, path in [
        (sources.ImageFolder, "photos"),
        (sources.Parquet, "rows"),
        (sources.Parquet, "rows/*.parquet"),
        (stream, "rows"),
    ]:
        with pytest.raises(raydl.RaydlError, match="a(.parquet)? is a link"):
            build(tmp_path / path)


def test_links_lead_where_the_system_goes(tmp_path):
    write_parquet(tmp_path / "real" / "inner" / "b.parquet", {"n": [1]})
    write_parquet(tmp_path / "real" / "a.parquet", {"n": [2]})
    write_parquet(tmp_path / "a.parquet", {"n": [3]})
    (tmp_path / "real" / "inner" / "up").symlink_to("..")
    assert sorted(numbers(stream(tmp_path / "real" / "**" / "*.parquet"))) == [1, 2]
    (tmp_path / "link").symlink_to(tmp_path / "real" / "inner")
    assert numbers(stream(f"{tmp_path}/link/../a.parquet")) == [2]


@pytest.mark.parametrize(
    "filesystem", [None, pyarrow.fs.LocalFileSystem(), fsspec.filesystem("file")]
)
@pytest.mark.parametrize("kind", ["WebDataset", "TFRecord", "Parquet", "Stream"])
def test_a_file_that_is_rewritten_at_the_same_size(tmp_path, kind, filesystem):
    name, write = {
        "WebDataset": ("a.tar", lambda n: write_tar(path, [{"cls": n}])),
        "TFRecord": ("a.tfrecord", lambda n: write_tfrecord(path, [{"n": (n, "int")}])),
        "Parquet": ("a.parquet", lambda n: write_parquet(path, {"n": [n]})),
        "Stream": ("a.jsonl", lambda n: path.write_text(f'{{"n": {n}}}')),
    }[kind]
    path, options = tmp_path / name, {"shuffle_buffer": 0} if kind == "Stream" else {}
    write(1)
    before = path.stat()
    source = getattr(sources, kind)(str(path), filesystem=filesystem, **options)
    write(2)
    os.utime(path, (before.st_atime, before.st_mtime + 5))
    assert path.stat().st_size == before.st_size
    with pytest.raises(raydl.RaydlError, match="has changed"):
        list(loader(source, 1))


def test_an_empty_path_or_a_folder_is_one_bad_sample(tmp_path):
    (tmp_path / "file").write_bytes(b"x")
    paths = [str(tmp_path / "file"), "", str(tmp_path), str(tmp_path / "file")]
    source = sources.Table({"path": paths}, files={"data": "{path}"})
    shard = loader(source, 4, on_error="replace", sampler=samplers.Sequential()).iterator()
    assert [batch["data"] for batch in shard] == [[b"x"] * 4]
    assert "sample 1: " in shard.stats() and "is a folder" in shard.stats()


def test_tar_samples_may_have_any_name(tmp_path):
    names = ["README.md", "a.cls", "license.cls", "thumbs.cls", "readme.cls"]
    for build in both(write_members(tmp_path / "a.tar", names)):
        assert sum(len(batch["cls"]) for batch in loader(build(), 2)) == 4


def test_members_that_are_not_neighbours(tmp_path):
    path = write_members(tmp_path / "a.tar", ["0.txt", "1.txt", "0.cls", "1.cls"])
    assert sources.WebDataset(path)[1] == {"txt": "7", "cls": 7}
    with pytest.raises(raydl.RaydlError, match="0.cls lies apart"):
        list(stream(path, 1))


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_sample_that_lacks_a_member_is_the_bad_one(tmp_path, lacking):
    names = [
        f"{n}.{end}" for n in range(4) for end in ("txt", "cls") if (n, end) != (lacking, "cls")
    ]
    for build in both(write_members(tmp_path / "a.tar", names)):
        order = {} if isinstance(build(), sources.Stream) else {"sampler": samplers.Sequential()}
        with pytest.raises(raydl.SampleError, match="'cls'") as raised:
            list(loader(build(), 4, **order))
        assert raised.value.index == lacking
