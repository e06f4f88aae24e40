"""A part of a long sound is read alone, and has the samples that decoding from the start gives."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from raydl.media import audio, demuxing, indexes, sound_index
from testbed import http
from testbed.programs import ffmpeg
from tests.helpers.support import REPOSITORY, loader
from tests.media.files import decoded, first_batch, wav

RATE, SECONDS = 16_000, 64
PICTURE = f"-f lavfi -i testsrc2=s=32x32:r=2:d={SECONDS} -g 4"
SEEKING = {
    "a.wav": "",
    "24.wav": "-c:a pcm_s24le -ac 2",
    "a.aiff": "",
    "a.caf": "",
    "a.flac": "",
    "24.flac": "-ac 2 -sample_fmt s32 -frame_size 1000 -ar 11000",
    "a.wv": "",
    "a.mp3": "-q:a 2 -compression_level 9",
    "a.mp4": f"{PICTURE} -aac_pns 0 -aac_coder fast",
    "a.mkv": f"{PICTURE} -c:a flac",
}
# Opening Ogg, ASF or MPEG-TS reads much of so short a file. The others make up noise.
OTHERS = {
    "a.ogg": "-c:a libvorbis",
    "a.ts": f"{PICTURE} -c:v libx264 -c:a aac -aac_pns 0 -aac_coder fast",
    "a.m4a": "-aac_coder fast -b:a 24k",
    "a.ac3": "-ar 32000 -b:a 48k",
    "a.wma": "-b:a 128k",
    "noisy.wma": "-ar 44100 -b:a 24k",
}


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    """So that a minute of sound counts as a long file."""
    monkeypatch.setattr(audio, "_SMALL_FILE", 0)
    monkeypatch.setattr(demuxing, "_READ_AHEAD", (4096, 4096))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Gives a file of a noisy voice with two silent stretches, in the format of its name."""
    folder = tmp_path_factory.mktemp("recordings")
    time = np.arange(SECONDS * RATE + 123) / RATE
    voice = np.sin(900 * time + 30 * np.sin(5 * time)) * np.sin(7 * time) / 3
    voice += np.random.default_rng(0).normal(0, 0.02, len(time))
    voice[10 * RATE : 20 * RATE] = voice[40 * RATE : 41 * RATE] = 0
    soundfile.write(folder / "source.wav", voice, RATE)

    def made(name):
        if not (folder / name).exists():
            ffmpeg("-i", folder / "source.wav", *(SEEKING | OTHERS)[name].split(), folder / name)
        return folder / name

    return made


def loader_of_parts(path, starts, seconds=1.0, **options):
    table = {"path": [str(path)] * len(starts), "start": starts}
    source = sources.Table(table, files={"audio": "{path}"})
    step = T.DecodeAudio(**{"seconds": seconds, "start": "start", "mono": False, **options})
    return loader(source, len(starts), transform=step, sampler=range(len(starts)))


def parts(path, starts, **options):
    """Returns the parts, and the bytes that were read for each."""
    made = loader_of_parts(path, starts, **options)
    return next(iter(made))["audio"].numpy(), made.metrics()["bytes_read"] / len(starts)


def cut(whole, rate, start, seconds=1.0):
    part = whole[:, round(start * rate) :][:, : round(seconds * rate)]
    return np.pad(part, ((0, 0), (0, round(seconds * rate) - part.shape[1])))


def rate_of(name):
    return {"24.flac": 11_000, "a.ac3": 32_000, "noisy.wma": 44_100}.get(name, RATE)


@pytest.mark.parametrize("name", [*SEEKING, *OTHERS])
def test_a_part_equals_that_of_the_whole_sound(recording, name):
    path = recording(name)
    whole = decoded(path.read_bytes(), mono=False)
    starts = [6.25, 0, 15, 19.9, 33.333, 40.5, 57.01, 63.5]
    for start, part in zip(starts, parts(path, starts)[0], strict=True):
        assert np.array_equal(part, cut(whole, rate_of(name), start)), start
    as_array = {"array": whole, "sampling_rate": rate_of(name)}
    step = T.DecodeAudio(seconds=0.5, start="random", sample_rate=22_050)
    expected = first_batch([{"audio": as_array}] * 3, step)["audio"]
    assert first_batch([{"audio": sources.File(path)}] * 3, step)["audio"].equal(expected)
    with pytest.raises(raydl.SampleError, match="ends at (64|63.99).* before start=70"):
        parts(path, [70])


@pytest.mark.parametrize("name", SEEKING)
def test_only_the_part_is_read_at_any_offset(recording, name):
    path = recording(name)
    parts(path, [60])  # It builds the index, if the format needs one.
    for start in (8, 30, 60, 63.5):
        assert parts(path, [start])[1] < path.stat().st_size / 3, start


@pytest.mark.parametrize("name", ["a.wma", "noisy.wma"])
def test_a_part_of_a_wma_file_is_not_decoded_from_the_start(recording, name, monkeypatch):
    path = recording(name)
    whole = decoded(path.read_bytes(), mono=False)
    monkeypatch.delattr(sound_index.IndexedSound, "_from_the_start")
    starts = [22.2, 30, 35.5, 45.1, 52.7, 60]
    for start, part in zip(starts, parts(path, starts)[0], strict=True):
        assert np.array_equal(part, cut(whole, rate_of(name), start)), start


def test_the_schema_of_a_table_reads_none_of_its_files(recording):
    path = recording("a.flac")
    with http.Server(path.parent) as web:
        source = sources.Table({"path": [web.url(path.name)]}, files={"audio": "{path}"})
        loader(source, 1, transform=T.DecodeAudio(start=50, seconds=1, sample_rate=RATE))
        assert web.bytes_sent == 0


@pytest.mark.parametrize("name", ["a.wav", "24.wav", "a.aiff", "a.caf", "a.flac", "24.flac"])
def test_lossless_parts_are_soundfiles_and_need_no_index(recording, name):
    path = recording(name)
    rate = rate_of(name)
    expected = soundfile.read(path, 30 * rate, 25 * rate, dtype="float32", always_2d=True)[0].T
    assert np.array_equal(parts(path, [25], seconds=30)[0][0], expected)
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz"))


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_a_remote_part_costs_few_bytes(recording, name):
    path = recording(name)
    expected, _ = parts(path, [50])
    with http.Server(path.parent) as web:
        made = loader_of_parts(web.url(name), [50])
        list(made)
        web.sent.clear()
        assert np.array_equal(next(iter(made))["audio"], expected)
        assert web.bytes_sent < path.stat().st_size / 3


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.mp3"])
def test_max_seconds_limits_the_part_and_not_the_file(recording, name):
    path = recording(name)
    for options in ({"seconds": 2, "start": "center"}, {"seconds": 2, "start": 50}, {"start": 63}):
        expected = decoded(path.read_bytes(), **options)
        for value in (path.read_bytes(), sources.File(path)):
            assert np.array_equal(decoded(value, max_seconds=2, **options), expected)
    for options in ({}, {"start": 50}):
        with pytest.raises(raydl.SampleError, match="max_seconds=2"):
            decoded(sources.File(path), max_seconds=2, **options)


def test_seconds_may_come_from_a_field():
    ramp = np.arange(8000, dtype=np.float32) / 8000
    rows = [{"audio": wav(ramp), "at": at, "n": n} for at, n in ((0.5, 0.25), (0.75, 0.5))]
    step = T.DecodeAudio(seconds="n", start="at", max_seconds=1)
    batch = first_batch(rows, step, collate={"audio": collate.Padded()})
    assert batch["audio_mask"].sum(dim=1).tolist() == [2000, 2000]
    assert np.array_equal(batch["audio"][:, :2000], [ramp[4000:6000], ramp[6000:]])
    assert batch["audio"].shape == (2, 4000)
    for seconds, message in ((2.0, "more than max_seconds=1"), (0.0, "seconds must lie between")):
        with pytest.raises(raydl.RaydlError, match=message):
            first_batch([{**rows[0], "n": seconds}], step)
    with pytest.raises(ArgumentError, match="seconds is a number or a field"):
        first_batch(rows, T.DecodeAudio(seconds="length"))


@pytest.mark.parametrize("name", ["a.flac", "a.mp3"])
def test_damage_spoils_a_part_that_holds_it_but_no_earlier_one(recording, name, tmp_path):
    file = recording(name).read_bytes()
    hole = len(file) * 3 // 4
    (tmp_path / name).write_bytes(file[:hole] + bytes(2000) + file[hole + 2000 :])
    (tmp_path / "cut").write_bytes(file[:hole])
    expected, _ = parts(recording(name), [30])
    for path in (tmp_path / name, tmp_path / "cut"):
        assert np.array_equal(parts(path, [30])[0], expected)
        with pytest.raises(raydl.SampleError, match="damaged"):
            parts(path, [45], seconds=15)
    with pytest.raises(raydl.SampleError, match="damaged"):
        parts(tmp_path / "cut", [0], start="random")


def test_a_flac_file_cut_from_another_counts_from_its_own_start(recording, tmp_path):
    ffmpeg("-ss", 22, "-i", recording("a.flac"), "-c", "copy", tmp_path / "a.flac")
    played = np.frombuffer(ffmpeg("-i", tmp_path / "a.flac", "-f", "f32le", "-"), np.float32)
    assert np.array_equal(parts(tmp_path / "a.flac", [8])[0][0], cut(played[None], RATE, 8))


def test_a_stored_index_of_version_1_is_used(recording, monkeypatch):
    path = recording("a.mp3")
    expected, _ = parts(path, [50])
    (stored,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("sound1-*")
    with np.load(stored) as arrays:
        kinds = {name: array.dtype.kind + str(array.ndim) for name, array in arrays.items()}
    assert kinds == {
        **{"starts": "i1", "checksums": "u1", "marks": "i1", "stamp": "i1", "ffmpeg": "U0"},
        **{"rate": "i0", "channels": "i0", "length": "i0", "is_whole": "b0", "end": "i0"},
    }
    monkeypatch.setattr(indexes, "_latest", indexes._Latest())
    again, count = parts(path, [50])
    assert np.array_equal(again, expected)
    assert count < path.stat().st_size / 3


def test_the_sample_of_a_version_1_index_still_opens():
    folder = REPOSITORY / "tests/fixtures/sound_index_v1"
    sound = (folder / "sweep.mp3").read_bytes()
    with np.load(folder / "index.npz") as arrays:
        stored = sound_index.SoundIndex.from_stored(dict(arrays))
    fresh = sound_index.scan(sound, len(sound), until=100)
    assert (stored.rate, stored.channels, stored.length, stored.is_whole) == (8000, 1, 24000, True)
    assert np.array_equal(stored.starts, fresh.starts) and np.array_equal(stored.marks, fresh.marks)
    assert stored.serves(until=100) == (stored.ffmpeg == fresh.ffmpeg)
