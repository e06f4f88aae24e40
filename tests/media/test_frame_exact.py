"""Frame n is the nth that the ffmpeg program gives, from wherever decoding begins."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.media import Limits, frame_index, indexes
from raydl.storage.index_cache import load
from testbed.programs import ffmpeg
from tests.helpers.support import REPOSITORY, loader
from tests.media.files import H264, HEIGHT, WIDTH, copied, error, first_batch, make, played, table

OPEN_GOP = f"{H264} -x264-params open-gop=1"
HEVC = "-c:v libx265 -pix_fmt yuv420p -x265-params keyint=12:log-level=none:pools=none"
VP9 = "-c:v libvpx-vp9 -g 12 -auto-alt-ref 1 -cpu-used 8"
AV1 = "-c:v libaom-av1 -g 12 -cpu-used 8"
UNEVEN = "-vf setpts=N*N/8+N -fps_mode passthrough"
MADE = {
    "b-frames.mp4": H264,
    "open-gop.mp4": OPEN_GOP,
    "open-gop.mov": OPEN_GOP,
    "open-gop.mkv": OPEN_GOP,
    "open-gop.avi": OPEN_GOP,
    "open-gop.mts": OPEN_GOP,
    "intra-refresh.mp4": f"{H264} -intra-refresh 1",
    "h264.flv": H264,
    "sorenson.flv": "-c:v flv -g 12 -q 3",
    "wmv2.wmv": "-c:v wmv2 -g 12 -q 3",
    "mpeg2.mxf": "-c:v mpeg2video -g 12 -bf 2 -q 3",
    "raw.h264": H264,
    "raw.hevc": HEVC,
    "raw.y4m": "-pix_fmt yuv420p",
    "fragments.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "dash.mp4": f"{H264} -movflags dash+global_sidx",
    "fast-start.mp4": f"{H264} -movflags faststart",
    "hevc.mp4": HEVC,
    "hevc.mkv": HEVC,
    "vp9.webm": VP9,
    "vp9.mp4": VP9,
    "vp8.webm": "-c:v libvpx -g 12 -cpu-used 8",
    "av1.mp4": AV1,
    "av1.webm": AV1,
    "mpeg4.avi": "-c:v mpeg4 -g 12 -bf 2 -q 3 -vtag XVID",
    "mjpeg.avi": "-c:v mjpeg -q 3",
    "prores.mov": "-c:v prores",
    "ffv1.mkv": "-c:v ffv1",
    "mpeg2.mpg": "-c:v mpeg2video -g 12 -bf 2 -q 3",
    "variable-rate.mp4": f"{H264} {UNEVEN}",
    "variable-rate.mkv": f"{H264} {UNEVEN}",
    "variable-rate.avi": f"-c:v mpeg4 -g 12 -q 3 {UNEVEN}",
    "late-start.mp4": f"{H264} -output_ts_offset 7.3",
    "late-start.mkv": f"{H264} -output_ts_offset 7.3",
    "no-count.webm": f"{VP9} -live 1",
}
# Cut without encoding: an edit list hides the frames before the cut, or they cannot be decoded.
CUT = {
    "edit-list.mp4": (H264, "-ss 0.7", ""),
    "edit-list-open-gop.mp4": (OPEN_GOP, "-ss 0.7", ""),
    "leading-frames.mkv": (OPEN_GOP, "-ss 0.7", ""),
    "leading-frames-hevc.mkv": (HEVC, "-ss 0.7", ""),
    "no-first-keyframe.mkv": (H264, "", "-ss 0.2 -copyinkf"),
}


def check_every_frame(path, size=(HEIGHT, WIDTH), most=1.5):
    expected = played(path, size)
    assert min(error(a, b) for a, b in itertools.pairwise(expected)) > 2 * most
    frames = sources.Frames(path)
    assert frames.lengths.tolist() == [len(expected)]
    straight = np.stack([sample["image"] for sample in frames])
    assert error(straight, expected) < most

    starts = np.arange(len(expected))
    step = T.DecodeVideo(frames=3, stride=4, start="start")
    wanted = straight[np.minimum(starts[:, None] + [0, 4, 8], starts[-1])]
    assert np.array_equal(first_batch(table(path, start=starts), step)["video"], wanted)
    in_memory = [{"video": path.read_bytes(), "start": starts[-10]}]
    assert np.array_equal(first_batch(in_memory, step)["video"][0], wanted[-10])


@pytest.mark.parametrize("name", MADE)
def test_codecs_and_containers(tmp_path, name):
    check_every_frame(make(tmp_path / name, MADE[name]))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mts"])
def test_a_recovery_point_of_intra_refresh_is_no_keyframe(tmp_path, name):
    """The file ends before the last refresh has swept the picture."""
    path = make(tmp_path / name, f"{H264} -bf 0 -intra-refresh 1", count=60)
    expected = played(path)
    starts = np.arange(44, 60)
    clips = first_batch(table(path, start=starts), T.DecodeVideo(frames=1, start="start"))
    assert error(clips["video"][:, 0], expected[starts]) < 0.1
    backwards = next(iter(loader(sources.Frames(path), 2, sampler=[59, 53])))
    assert error(backwards["image"], expected[[59, 53]]) < 0.1


def test_a_folder_of_rarer_containers(tmp_path):
    kinds = {"a.dv": "-pix_fmt yuv420p", "a.ivf": VP9, "a.m2v": "-q 3", "a.m4v": "-f m4v -q 3"}
    kinds |= {"a.mxf": "-q 3", "a.nut": "-q 3", "a.wmv": "-q 3"}
    paths = [make(tmp_path / name, options, 2, "720x576") for name, options in kinds.items()]
    step = T.DecodeVideo(frames=2, start=0)
    clips = first_batch(sources.VideoFolder(tmp_path), step)["video"]
    for clip, path in zip(clips, paths, strict=True):
        assert error(clip, played(path, (576, 720))) < 2
    gif = make(tmp_path / "a.gif", "", count=2)
    assert error(first_batch(table(gif), step)["video"][0], played(gif)) == 0


@pytest.mark.parametrize("name", ["a.wmv", "a.mxf"])
def test_rarer_containers_are_found_cut(tmp_path, name):
    whole = make(tmp_path / name, "-q 3").read_bytes()
    with pytest.raises(raydl.SampleError, match="cut off"):
        first_batch([{"video": whole[: len(whole) * 2 // 3]}], T.DecodeVideo(frames=1, start=0))


@pytest.mark.parametrize("name", CUT)
def test_files_that_were_cut_without_encoding(tmp_path, name):
    options, before, after = CUT[name]
    path = copied(make(tmp_path / "whole.mp4", options), name, before, after)
    assert len(played(path)) < 40
    check_every_frame(path)


@pytest.mark.parametrize("mirror", ["", "-display_hflip"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_phone_videos_are_turned_upright(tmp_path, degrees, mirror):
    stored = make(tmp_path / "a.mp4", count=12)
    path = copied(stored, "turned.mov", f"-display_rotation {degrees} {mirror}")
    # ffmpeg turns before it converts the colours, which moves their coarser samples a little.
    check_every_frame(path, (WIDTH, HEIGHT) if degrees % 180 else (HEIGHT, WIDTH), 3)


@pytest.mark.parametrize("bits", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("span", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["smpte170m", "bt709"])
@pytest.mark.parametrize("kind", ["libx264.mp4", "libvpx-vp9.webm"])
def test_colours_come_back_as_they_were_drawn(tmp_path, kind, matrix, span, bits):
    colours = np.array(
        [[230, 20, 30], [20, 220, 40], [30, 40, 240], [8, 8, 8], [245] * 3], np.uint8
    )
    drawn = np.broadcast_to(colours[:, None, None], (5, 32, 32, 3))
    scale = f"scale=out_color_matrix={matrix}:out_range={span},format={bits}"
    given = f"-f rawvideo -pix_fmt rgb24 -s 32x32 -i - -vf {scale} -c:v {kind.partition('.')[0]}"
    tags = f"-colorspace {matrix} -color_range {span} -crf 1"
    ffmpeg(*given.split(), *tags.split(), tmp_path / kind, given=drawn.tobytes())
    (clip,) = first_batch(table(tmp_path / kind), T.DecodeVideo(frames=5, start=0))["video"]
    assert error(clip, drawn.transpose(0, 3, 1, 2)) < 3
    assert error(clip, played(tmp_path / kind, (32, 32))) < 2


def hdr_video(path, transfer, signal):
    """A frame for each colour of `signal`, which has BT.2020 RGB values from 0 to 1."""
    colours = np.round(np.array(signal) * 65535).astype("<u2")
    drawn = np.broadcast_to(colours[:, None, None], (len(colours), 32, 32, 3))
    given = "-f rawvideo -pix_fmt rgb48le -s 32x32 -i - -c:v libx264 -crf 1"
    tags = f"setparams=color_trc={transfer}:color_primaries=bt2020"
    steps = f"scale=out_color_matrix=bt2020,format=yuv420p10le,{tags}"
    ffmpeg(*given.split(), "-vf", steps, path, given=drawn.tobytes())
    step = T.DecodeVideo(frames=len(colours), start=0)
    return first_batch(table(path), step)["video"][0, :, :, 16, 16].numpy().astype(int)


# The standard signal levels of an 18% grey card and of white, and BT.709's pure red in BT.2020.
@pytest.mark.parametrize(
    ("transfer", "grey", "white", "red"),
    [
        ("smpte2084", 0.38, 0.58, (0.5325, 0.3265, 0.2192)),
        ("arib-std-b67", 0.38, 0.75, (0.6564, 0.2340, 0.1141)),
    ],
)
def test_hdr_is_tone_mapped(tmp_path, transfer, grey, white, red):
    signal = [[0] * 3, [grey] * 3, [white] * 3, [1] * 3, red]
    black, grey, white, peak, red = hdr_video(tmp_path / "a.mp4", transfer, signal)
    assert black.max() < 3
    assert np.abs(grey - 255 * (26 / 203) ** (1 / 2.4)).max() < 4  # 26 of white's 203 nits.
    assert 220 < white.min() <= white.max() < peak.min() - 10
    assert red[0] > 200 and red[1:].max() < 25


def test_an_index_is_built_once_and_again_when_its_file_changes(tmp_path, monkeypatch):
    path, scans = make(tmp_path / "a.mkv"), []
    scan = frame_index.scan
    monkeypatch.setattr(frame_index, "scan", lambda *given: scans.append(1) or scan(*given))
    assert len(sources.Frames(path)) == len(sources.Frames(path)) == 40
    first_batch(table(path), T.DecodeVideo())
    assert len(scans) == 1
    assert len(sources.Frames(make(path, count=13))) == 13


def test_an_index_of_format_1_is_built_again(tmp_path, monkeypatch):
    stored = REPOSITORY / "tests/fixtures/frame_index_v1"
    path = shutil.copy(stored / "video.mp4", tmp_path)
    expected = first_batch(table(path), T.DecodeVideo(start=0))["video"]
    (current,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("frames2-*")
    old = {**np.load(stored / "index.npz"), "stamp": np.load(current)["stamp"]}
    np.savez(current.with_name(current.name.replace("frames2", "frames1")), **old)
    monkeypatch.setattr(indexes, "_latest", indexes._Latest())  # As in a new process.
    current.unlink()
    assert np.array_equal(first_batch(table(path), T.DecodeVideo(start=0))["video"], expected)
    assert len(sources.Frames(path)) == len(old["keyframes"]) == 14
    assert current.exists()


def test_an_index_of_format_2_is_still_read():
    stored = REPOSITORY / "tests/fixtures/frame_index_v2/index.npz"
    index = frame_index.FrameIndex.from_stored(load(stored, np.load(stored)["stamp"]))
    video = REPOSITORY / "tests/fixtures/frame_index_v1/video.mp4"
    fresh = frame_index.scan(video.read_bytes(), Limits())
    assert len(index) == 14 and index.track == fresh.track
    for name in ("extents", "packets", "keyframes", "times"):
        assert np.array_equal(getattr(index, name), getattr(fresh, name))
