"""Clips and sounds that start at a time or count from the end, and the frames that are repeats."""

import av
import numpy as np
import pytest
import soundfile
import torch

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from testbed.programs import ffmpeg
from tests.helpers.support import loader
from tests.media.files import H264, decoded, first_batch, make, played, table, wav
from tests.media.test_sound_meaning import clips_and_sounds, clock

NUMBERS = list(range(40))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make(tmp_path_factory.mktemp("clip") / "a.mp4")


def clips(path, at=(0,), frames=1, **options):
    source = table(path, at=at, numbers=[NUMBERS] * len(at))
    return first_batch(source, T.DecodeVideo(frames=frames, per_frame="numbers", **options))


def first_frames(path, at=(0,), **options):
    return clips(path, at, **options)["numbers"][:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", ""),
        ("late.mkv", "-output_ts_offset 7"),
        ("a.ts", ""),
        ("uneven.mov", "-vf setpts=N+gt(N\\,20)*10+gt(N\\,30)*N -fps_mode passthrough"),
    ],
)
def test_a_clip_starts_with_the_frame_that_is_shown_at_its_time(tmp_path, name, options):
    path = make(tmp_path / name, f"{H264} {options}")
    with av.open(path) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    times -= times[0]
    at_their_times = clips(path, times.astype(np.float32), start_seconds="at")
    assert at_their_times["numbers"][:, 0].tolist() == NUMBERS
    assert torch.equal(at_their_times["video"], clips(path, NUMBERS, start="at")["video"])
    assert first_frames(path, times[1:] - 0.005, start_seconds="at") == NUMBERS[:-1]


@pytest.mark.parametrize("rate", [30, 240])
def test_times_that_the_container_has_rounded(tmp_path, rate):
    path = tmp_path / "a.mkv"
    ffmpeg(*f"-f lavfi -i testsrc2=s=32x32:r={rate} -frames:v 40 {H264}".split(), path)
    times = np.arange(40) / rate
    assert first_frames(path, times, start_seconds="at") == NUMBERS
    from_the_end = first_frames(path, times - 40 / rate, start_seconds="at", allow_negative=True)
    assert from_the_end == NUMBERS


def test_frames_and_seconds_are_never_guessed(path):
    assert first_frames(path, start=1) == first_frames(path, [1], start="at") == [1]
    assert (
        first_frames(path, start_seconds=1) == first_frames(path, [1], start_seconds="at") == [25]
    )
    with pytest.raises(TypeError, match="start_seconds="):
        T.DecodeVideo(start=1.0)
    with pytest.raises(raydl.SampleError, match="start_seconds="):
        clips(path, [1.0], start="at")
    with pytest.raises(ArgumentError, match="either start"):
        T.DecodeVideo(start=0, start_seconds=1)
    with pytest.raises(ArgumentError, match="start_seconds is .*no field 'when'"):
        clips(path, start_seconds="when")
    with pytest.raises(raydl.SampleError, match="starts at 1.6 s, but the video ends at 1.600 s"):
        clips(path, start_seconds=1.6)
    with pytest.raises(raydl.SampleError, match="start_seconds must lie between"):
        clips(path, [np.nan], start_seconds="at")


def test_a_negative_start_counts_from_the_end(path):
    assert clips(path, frames=3, start=-3)["numbers"].tolist() == [[37, 38, 39]]
    assert first_frames(path, start_seconds=-1) == [15]
    assert first_frames(path, start_seconds=-0.001) == [39]
    assert first_frames(path, start=-99) == first_frames(path, start_seconds=-99) == [0]
    assert first_frames(path, [-1, 1], start="at", allow_negative=True) == [39, 1]
    for start in ("start", "start_seconds"):
        with pytest.raises(raydl.SampleError, match="holds -1. .*allow_negative=True"):
            clips(path, [-1], **{start: "at"})


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
@pytest.mark.parametrize("length", [3, 70])
def test_the_end_of_a_sound(tmp_path, name, length):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, length * 8000), 8000)
    whole = decoded(path.read_bytes())
    source = sources.Table({"path": [str(path)]}, files={"audio": "{path}"})
    for options, part in [
        ({"start": -2}, whole[-16_000:]),
        ({"start": -2, "seconds": 0.5}, whole[-16_000:-12_000]),
        ({"start": -99}, whole),
    ]:
        assert np.array_equal(first_batch(source, T.DecodeAudio(**options))["audio"][0], part)


def test_the_end_of_a_short_sound_is_padded_and_a_field_must_mean_it():
    source = [{"audio": wav(np.ones(4000)), "at": -1.0}]
    step = T.DecodeAudio(start="at", seconds=1, allow_negative=True)
    mask = first_batch(source, step, collate={"audio": collate.Padded()})["audio_mask"]
    assert mask.tolist() == [[True] * 4000 + [False] * 4000]
    with pytest.raises(raydl.SampleError, match="allow_negative=True"):
        first_batch(source, T.DecodeAudio(start="at"))


@pytest.mark.parametrize(
    ("options", "frame"),
    [({"start_seconds": 1.01}, 25), ({"start_seconds": -0.4}, 40), ({"start": -5}, 45)],
)
def test_the_sound_follows_such_a_clip(tmp_path, options, frame):
    path = clock(tmp_path / "late-sound.mkv", "-output_ts_offset 7", "-itsoffset 0.5")
    clip = T.DecodeVideo(frames=2, per_frame="numbers", **options)
    sound = T.DecodeAudio(seconds=0.25)
    numbers, heard = clips_and_sounds(path, clip, sound)
    assert (numbers == frame).all()
    np.testing.assert_allclose(heard[:, 0] * 10, frame / 25 - 0.5, atol=2e-3)
    with pytest.raises(ArgumentError, match="straight after DecodeVideo"):
        clips_and_sounds(path, sound, clip)


def test_videos_of_two_frame_rates_start_at_one_time(path, tmp_path):
    slow = make(tmp_path / "slow.mp4", f"{H264} -vf setpts=N*5 -fps_mode passthrough")
    sample = {"video": [path.read_bytes(), slow.read_bytes()], "numbers": NUMBERS}
    for seconds in (1.4, -0.2):
        batch = first_batch([sample], T.DecodeVideo(frames=6, start_seconds=seconds, is_pad=True))
        for clip, file, number in zip(batch["video"], (path, slow), (35, 7), strict=True):
            errors = np.abs(played(file) - clip[0, 0].numpy().astype(float)).mean(axis=(1, 2, 3))
            assert errors.argmin() == number
        assert [mask.sum() for mask in batch["video_is_pad"]] == [1, 0]
    with pytest.raises(raydl.SampleError, match="fits several videos"):
        first_batch([sample], T.DecodeVideo(start_seconds=1, per_frame="numbers"))


def test_repeats_are_marked_only_on_request(path):
    options = {"at": [0, 19, 20, 39], "frames": 3, "stride": 10, "start": "at"}
    batch = clips(path, **options, is_pad=True)
    assert batch["video_is_pad"].dtype == torch.bool
    assert batch["video_is_pad"].int().tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1]]
    assert set(batch) - set(clips(path, **options)) == {"video_is_pad"}

    step = T.DecodeVideo(frames=42, is_pad=True)
    nested = [{"cams": [{"video": path.read_bytes()}] * 2}]
    batch = first_batch(nested, step, T.Resize(8, field="video"))
    assert [cam["video_is_pad"].sum() for cam in batch["cams"]] == [2, 2]
    with pytest.raises(ArgumentError, match="overwrite the field 'video_is_pad'"):
        loader(table(path, video_is_pad=[0]), 1, transform=step)
    with pytest.raises(ArgumentError, match="needs a field with a name"):
        loader([(path.read_bytes(), 0)], 1, transform=T.DecodeVideo(0, is_pad=True))
