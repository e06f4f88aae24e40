"""A zip archive gives what its extracted files would, and is read in place."""

import io
import os
import zipfile

import numpy as np
import pytest

import raydl
from examples.movies import draw_videos
from raydl import sources
from raydl import transforms as T
from raydl.cli import main
from raydl.errors import ArgumentError, DataError, PathError
from testbed import http
from testbed.writers import write_tar
from tests.helpers.layouts import write, write_zip
from tests.helpers.support import encode, loader, photo, rows

CHANCE = np.random.default_rng(0)
PHOTOS = {
    f"{name}/{number}.jpg": CHANCE.bytes(5000) + bytes(number)
    for number in (10, 2, 1, 0)
    for name in ("dög", "cat")
}


@pytest.fixture(autouse=True)
def _own_indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def samples(source):
    return [source[index] for index in range(len(source))]


class Pipe(io.BytesIO):
    """A writer that cannot seek puts each member's sizes behind it."""

    def seek(self, *place):
        raise OSError


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("form", ["plain", "zip64", "piped", "prefixed"])
def test_as_the_extracted_files(tmp_path, monkeypatch, method, form):
    files = {f"photos/{name}": content for name, content in PHOTOS.items()}
    files |= {"photos/cat/": b"", "__MACOSX/photos/cat/._0.jpg": b"x"}
    if form == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    content = write_zip(Pipe() if form == "piped" else io.BytesIO(), files, method).getvalue()
    assert (b"PK\6\6" in content) == (form == "zip64")
    write(tmp_path, {"a.zip": b"#!/bin/sh\n" * (form == "prefixed") + content})
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        archive.extractall(tmp_path)

    plain = sources.ImageFolder(tmp_path / "photos")
    for root in ("a.zip", "a.zip/photos"):
        zipped = sources.ImageFolder(tmp_path / root)
        assert samples(zipped) == samples(plain) and zipped.classes == ["cat", "dög"]
        assert zipped.paths[0] == f"{tmp_path}/a.zip/photos/cat/0.jpg"
    shard = sources.WebDataset(tmp_path / "a.zip")
    assert samples(shard) == [{"jpg": content} for content in PHOTOS.values()]


def test_samples_as_in_a_tar_file(tmp_path):
    members = {"0.txt": "", "1.txt": "né", "1.json": "[1]", "0.json": "{}", "README.md": "x"}
    write_zip(tmp_path / "0.zip", {})
    write_zip(tmp_path / "1.zip", members)
    write(tmp_path, {"labels.csv": "a,b"})
    wanted = [{"json": {}, "txt": ""}, {"json": [1], "txt": "né"}]
    for _ in ("scanned", "cached"):
        assert samples(sources.WebDataset(tmp_path)) == wanted
    write_tar(tmp_path / "2.tar", [{"txt": b"tar"}])
    assert len(sources.WebDataset(tmp_path)) == 1
    both = sources.WebDataset([tmp_path / "2.tar", (tmp_path / "1.zip").rename(tmp_path / "1")])
    assert both.column("txt").tolist() == ["tar", "", "né"]


def test_splits_keep_their_class_numbers(tmp_path):
    write_zip(
        tmp_path / "all.zip",
        dict.fromkeys(["d/train/a/0.jpg", "d/train/b/1.jpg", "d/val/b/2.jpg"], "x"),
    )
    assert sources.ImageFolder(tmp_path / "all.zip", split="val").labels.tolist() == [1]
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.ImageFolder(tmp_path / "all.zip")
    with pytest.raises(PathError, match="does not exist"):
        sources.ImageFolder(tmp_path / "all.zip/absent")
    write_zip(tmp_path / "train.zip", {"train/a/0.jpg": "x", "train/b/1.jpg": "x"})
    write_zip(tmp_path / "val.zip", {"val/b/2.jpg": "x"})
    for root in ("all.zip/d/val", "val.zip"):
        with pytest.raises(ArgumentError, match=r"classes=train\.classes"):
            sources.ImageFolder(tmp_path / root)
    assert sources.ImageFolder(tmp_path / "val.zip", ["a", "b"]).labels.tolist() == [1]
    write_zip(tmp_path / "val.zip", {"b/2.jpg": "x"})
    with pytest.raises(ArgumentError, match=r"classes=train\.classes"):
        sources.ImageFolder(tmp_path / "val.zip")
    assert sources.ImageFolder(tmp_path / "val.zip", ["a", "b"]).labels.tolist() == [1]


@pytest.mark.parametrize("source", [sources.ImageFolder, sources.WebDataset])
def test_remote_archives_resume_and_are_cached(tmp_path, source):
    path = write_zip(tmp_path / "a.zip", PHOTOS)
    os.utime(path, (1.7e9, 1.7e9))
    local = loader(source(path), 2)
    raydl.testing.check(local, steps=5, worlds=[2])
    batches = iter(local)
    next(batches)
    state = local.state_dict()
    wanted = list(map(rows, batches))
    readers = raydl.Readers(per_shard=0, disk_cache="1GB", disk_cache_dir=tmp_path / "disk")
    with http.Server(tmp_path) as server:
        for _ in ("cold", "warm"):
            with loader(source(server.url("a.zip")), 2, readers=readers) as remote:
                remote.load_state_dict(state)
                assert list(map(rows, remote)) == wanted
                counts = remote.metrics()
        assert counts["disk_cache_hit_bytes"] > 0 == counts["disk_cache_miss_bytes"]

    write_zip(path, {name: content[::-1] for name, content in PHOTOS.items()})
    with pytest.raises(raydl.StateMismatchError):
        loader(source(path), 2).load_state_dict(state)


@pytest.mark.parametrize("source", [sources.ImageFolder, sources.WebDataset])
def test_damage_is_named(tmp_path, source):
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        content = bytearray(write_zip(io.BytesIO(), PHOTOS, method).getvalue())
        content[1000] ^= 1
        damaged = source(write(tmp_path, {f"{method}.zip": content}) / f"{method}.zip")
        with pytest.raises(raydl.SampleError, match=r"\.zip.dög/10.*damaged"):
            samples(damaged)
    with pytest.raises(DataError, match=r"cut\.zip is cut off"):
        source(write(tmp_path, {"cut.zip": content[:-30]}) / "cut.zip")
    content[content.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(DataError, match=r"locked\.zip: .* is encrypted"):
        source(write(tmp_path, {"locked.zip": content}) / "locked.zip")
    with pytest.raises(DataError, match="method bzip2"):
        source(write_zip(tmp_path / "bzip2.zip", PHOTOS, zipfile.ZIP_BZIP2))


def test_check_finds_a_bad_image(tmp_path, capsys):
    good = encode(photo())
    path = write_zip(tmp_path / "a.zip", {"a/0.jpg": good, "b/1.jpg": good[:-300]})
    assert main(["check", str(path)]) == 1
    assert "a.zip/b/1.jpg" in capsys.readouterr().out


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_clips_of_zipped_videos(tmp_path, method):
    draw_videos(tmp_path / "videos", 1)
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.mp4")}
    zipped = sources.VideoFolder(write_zip(tmp_path / "videos.zip", files, method))
    plain = sources.VideoFolder(tmp_path / "videos")
    assert samples(zipped) == samples(plain) and zipped.classes == plain.classes
    clips = [
        list(map(rows, loader(source, 2, transform=T.DecodeVideo(frames=4))))
        for source in (zipped, plain)
    ]
    assert clips[0] and clips[0] == clips[1]


def test_members_beyond_4_gb(tmp_path):
    names = sorted(PHOTOS)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in names:
            if name == names[3]:  # The gap takes no room on the disk.
                archive.start_dir = archive.fp.seek(5 << 30)
            archive.writestr(name, PHOTOS[name])
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.getinfo(names[3]).header_offset == 5 << 30
        wanted = list(map(archive.read, names))
    assert [each["image"] for each in samples(sources.ImageFolder(tmp_path / "a.zip"))] == wanted
    for _ in ("scanned", "cached"):
        assert [each["jpg"] for each in samples(sources.WebDataset(tmp_path / "a.zip"))] == wanted


def test_more_members_than_16_bits_count(tmp_path):
    files = {f"cat/{number:05}.jpg": b"%d" % number for number in range(65_540)}
    write_zip(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    for build, field in ((sources.ImageFolder, "image"), (sources.WebDataset, "jpg")):
        source = build(tmp_path / "a.zip")
        assert len(source) == len(files)
        assert [source[index][field] for index in (0, 65_535, -1)] == [b"0", b"65535", b"65539"]
