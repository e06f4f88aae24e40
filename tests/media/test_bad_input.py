"""Bad files are bad samples, named by their paths. The command line finds them."""

import importlib.util
import json
import random
import shutil

import pytest

import raydl
from raydl import cli, sources
from raydl import transforms as T
from raydl.media import Limits, frame_index, video
from raydl.storage import retries
from testbed import http
from testbed.programs import ffmpeg
from testbed.writers import write_tar
from tests.helpers.support import loader
from tests.media.files import H264, error, first_batch, make, played, table

FIRST = T.DecodeVideo(frames=2, start=0)


def refused(path, message, step=FIRST):
    with pytest.raises(raydl.SampleError, match=message) as caught:
        first_batch(table(path), step)
    assert caught.value.file == str(path)


@pytest.mark.parametrize("share", [0.02, 0.6, 0.98])
@pytest.mark.parametrize(
    "name", ["a.mp4", "faststart.mp4", "frag_keyframe+empty_moov.mp4", "a.mkv", "a.avi", "a.flv"]
)
def test_a_cut_file_is_bad_even_if_the_clip_lies_before_the_cut(tmp_path, name, share):
    flags = f"-movflags {name[:-4]}+skip_trailer" if len(name) > 5 else ""
    path = make(tmp_path / name, f"{H264} {flags}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    refused(path, "cut off|damaged")


def test_files_without_a_video(tmp_path):
    (tmp_path / "empty.mp4").touch()
    refused(tmp_path / "empty.mp4", "the file is empty")
    refused(tmp_path / "gone.mp4", "does not exist")
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    refused(tmp_path / "page.mp4", "no video or audio file")
    cover = "-f lavfi -i sine=d=1 -f lavfi -i color=s=16x16:d=0.04 -map 0 -map 1 -c:v png"
    ffmpeg(*cover.split(), "-disposition:v", "attached_pic", tmp_path / "song.mp4")
    refused(tmp_path / "song.mp4", "no video track")
    refused(make(tmp_path / "mute.mp4"), "no audio track", T.DecodeAudio("video"))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
        '<?xml version="1.0"?><MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period>'
        "<AdaptationSet><Representation><BaseURL>{}</BaseURL></Representation></AdaptationSet>"
        "</Period></MPD>",
    ],
    ids=["HLS", "concat", "DASH"],
)
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, text):
    make(tmp_path / "real.mts")
    monkeypatch.chdir(tmp_path)
    with http.Server(tmp_path) as web:
        for target in ("real.mts", web.url("real.mts")):
            (tmp_path / "list.mp4").write_text(text.format(target))
            for step in (FIRST, T.DecodeAudio("video")):
                refused(tmp_path / "list.mp4", "Playlists", step)
        assert not web.connections


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_limits_are_checked_before_decoding(tmp_path, monkeypatch, name):
    path = make(tmp_path / name)
    monkeypatch.setattr(video.Decoder, "decoded", None)
    for _ in ("by the header", "by the cached index"):
        refused(path, "max_pixels=6,000", T.DecodeVideo(max_pixels=6000))
        refused(path, "more than max_seconds=1", T.DecodeVideo(max_seconds=1))
        sources.Frames(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_random_damage_gives_a_clip_or_a_bad_sample(tmp_path, name):
    whole, chance = make(tmp_path / name, count=16).read_bytes(), random.Random(0)
    samples = [{"video": whole}]
    for _ in range(60):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[chance.choice([chance.randrange(len(whole)), chance.randint(-900, 900)])] ^= 255
        samples.append({"video": bytes(damaged)})
    steps = [T.DecodeVideo(frames=8, stride=2), T.Resize((8, 8))]
    made = loader(samples, 61, transform=steps, on_error="replace", max_error_rate=1)
    assert 0 < next(iter(made)).valid.sum() < 61
    causes = [sample["cause"] for sample in made.metrics()["latest_bad_samples"]]
    assert [cause for cause in causes if "Error: " in cause] == []


@pytest.mark.parametrize(
    ("name", "options", "spoiled"),
    [("a.mp4", f"{H264} -bf 0", range(15, 24)), ("a.avi", "-c:v mjpeg -q 3", [15])],
)
def test_a_frame_that_refers_to_a_damaged_one_is_bad_too(tmp_path, name, options, spoiled):
    path = make(tmp_path / name, options)
    expected = played(path)
    whole = bytearray(path.read_bytes())
    start, stop = frame_index.scan(bytes(whole), Limits()).extents[15]
    middle = (start + stop) // 2
    whole[middle:stop] = b"\xff" * (stop - middle)
    path.write_bytes(whole)
    step = T.DecodeVideo(frames=1, start="start")
    batch = first_batch(table(path, start=range(40)), step, on_error="replace")
    assert (~batch.valid).nonzero().flatten().tolist() == list(spoiled)
    assert error(batch["video"][batch.valid, 0], expected[batch.valid]) < 1.5


def test_an_outage_is_no_bad_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    make(tmp_path / "a.mkv")
    with http.Server(tmp_path) as web:
        readers = raydl.Readers(per_shard=0, timeout=0.5)
        for before in range(6):
            source = table(web.url("a.mkv"))
            made = loader(source, 1, transform=FIRST, on_error="replace", readers=readers)
            web.faults += [None] * before + [503] * 1000
            try:
                assert next(iter(made)).valid.all() and before > 1
            except raydl.errors.StorageError:
                assert not made.metrics()["bad_samples"]
            web.faults.clear()


@pytest.fixture
def one_cut(movies, tmp_path):
    root = shutil.copytree(movies, tmp_path / "videos")
    (root / "up/001.mp4").write_bytes((root / "up/001.mp4").read_bytes()[:900])
    return root


def test_frames_counts_a_bad_video_as_one_bad_sample_only_if_asked(one_cut):
    with pytest.raises(raydl.errors.DataError, match="001.mp4: the file is cut.*max_bad_videos=1"):
        sources.Frames(one_cut)
    frames = sources.Frames(one_cut, max_bad_videos=1)
    with pytest.raises(raydl.SampleError, match="up/001.mp4"):
        frames[int(frames.lengths[:13].sum())]


def test_the_command_line(one_cut, tmp_path, capsys):
    def run(*arguments):
        code = cli.main([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    files = sorted(one_cut.rglob("*.mp4"))
    write_tar(tmp_path / "a.tar", [{"mp4": path.read_bytes()} for path in files])
    for path in (one_cut, tmp_path / "a.tar", one_cut / "*/*.mp4"):
        code, found = run("inspect", path)
        assert (code, found["samples"], found["video_sizes"]["width"]["most"]) == (0, 16, 64)
        assert 20 <= found["video_sizes"]["frames"]["least"] < 40
        code, found = run("check", path)
        assert (code, [bad["index"] for bad in found["bad_samples"]]) == (1, [13])
        assert sum(found["videos"].values()) == 16
        assert run("preview", path, "-n", 2, "-o", tmp_path / "grid.png")[0] == 0


@pytest.mark.parametrize(
    "name", [T.DecodeVideo, T.DecodeAudio, sources.VideoFolder, sources.Frames]
)
def test_without_the_extra_the_error_gives_the_command(name, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"raydl\[video\].*pip install"):
        name("video")
