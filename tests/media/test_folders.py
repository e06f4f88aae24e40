"""Which files of a folder are videos."""

import shutil

import pytest

from raydl import sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.media.files import H264, first_batch, make

CODECS = {"ts": H264, "m2ts": H264, "3gp": H264, "flv": H264, "wmv": "-c:v wmv2", "VOB": ""}


def test_every_container_is_listed_and_typescript_is_not(tmp_path):
    (tmp_path / "cat").mkdir()
    for extension, codec in CODECS.items():
        make(tmp_path / f"cat/{extension}.{extension}", codec, count=5)
    (tmp_path / "cat/player.ts").write_text("export const volume: number = 1;\n")
    shutil.copy(tmp_path / "cat/3gp.3gp", tmp_path / "cat/music.m4a")

    videos = sources.VideoFolder(tmp_path)
    assert [path.rpartition(".")[2] for path in videos.paths] == sorted(CODECS)
    assert first_batch(videos, T.DecodeVideo(frames=2))["video"].shape[:2] == (len(CODECS), 2)
    assert sources.Frames(tmp_path).lengths.tolist() == [5] * len(CODECS)


def test_a_video_under_another_name_is_an_error(tmp_path):
    shutil.copy(make(tmp_path / "a.mp4", count=2), tmp_path / "b.download1")
    with pytest.raises(ArgumentError, match="b.download1.*extensions="):
        sources.VideoFolder(tmp_path)
    with pytest.raises(ArgumentError, match=r"b.download1.*\*.mp4"):
        sources.Frames(tmp_path)
    assert len(sources.VideoFolder(tmp_path, extensions=["mp4", "download1"])) == 2


def test_splits_of_videos(tmp_path):
    for split, count in {"training": 3, "testing": 2}.items():
        (tmp_path / split / "cat").mkdir(parents=True)
        make(tmp_path / split / "cat/a.mp4", count=count)
    for build in (sources.VideoFolder, sources.Frames):
        with pytest.raises(ArgumentError, match="splits 'test', 'train'"):
            build(tmp_path)
    assert sources.VideoFolder(tmp_path, split="test").classes == ["cat"]
    assert [len(sources.Frames(tmp_path, split=name)) for name in ("train", "all")] == [3, 5]
