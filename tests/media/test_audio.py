import io

import datasets
import numpy as np
import pytest
import soundfile

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from testbed.programs import ffmpeg
from tests.helpers.support import loader
from tests.media.files import decoded, first_batch, wav

SOUND = "aevalsrc=0.5*sin(440*2*PI*t)|0.3*sin(300*2*PI*t*t):s=48000:d=1.5"
NAMES = ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.opus", "a.m4a", "a.aiff", "a.mp4", "a.webm"]
NAMES += ["a.flv", "a.wma", "a.wv", "a.tta"]


def make(path):
    picture = "-f lavfi -i testsrc2=s=32x32:d=1.5" if path.suffix in (".mp4", ".webm") else ""
    ffmpeg("-f", "lavfi", "-i", SOUND, *picture.split(), path)
    return path


def heard(path, *options):
    values = np.frombuffer(ffmpeg("-i", path, *options, "-f", "f32le", "-"), np.float32)
    return values.reshape(-1, 2).T


@pytest.mark.parametrize("name", [*NAMES, "a.ac3", "a.eac3"])
def test_formats_agree_with_the_ffmpeg_program(tmp_path, name):
    path = make(tmp_path / name)
    stereo, expected = decoded(path.read_bytes(), mono=False), heard(path)
    assert stereo.dtype == np.float32
    np.testing.assert_allclose(stereo, expected, atol=1e-4)
    np.testing.assert_allclose(decoded(path.read_bytes()), expected.mean(axis=0), atol=1e-4)
    slower = decoded(path.read_bytes(), mono=False, sample_rate=16_000)
    assert slower.shape[1] == -(-expected.shape[1] // 3)
    np.testing.assert_allclose(
        slower[:, :23_000], heard(path, "-ar", 16_000)[:, :23_000], atol=1e-3
    )


@pytest.mark.parametrize("channels", [1, 2, 6, 9])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW"])
def test_wav_samples_are_exactly_soundfiles(subtype, channels):
    file = wav(np.random.default_rng(0).uniform(-1, 1, (5001, channels)), subtype=subtype)
    expected = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].T
    assert np.array_equal(decoded(file, mono=False), expected)


def test_seconds_and_start():
    ramp = np.arange(8000, dtype=np.float32) / 8000
    file = wav(ramp)
    assert np.array_equal(decoded(file, seconds=0.25), ramp[:2000])
    assert np.array_equal(decoded(file, seconds=0.5, start="center"), ramp[2000:6000])
    assert np.array_equal(decoded(file, seconds=1, start=0.5), np.pad(ramp[4000:], (0, 4000)))
    assert decoded(file, seconds=0.5, sample_rate=22_050).shape == (11_025,)
    parts = first_batch([{"audio": file}] * 8, T.DecodeAudio(seconds=0.5, start="random"))["audio"]
    assert len(set(parts[:, 0].tolist())) == 8 and parts.max() < 1 and parts[:, -1].min() > 0.49
    with pytest.raises(raydl.SampleError, match="ends at 1.00 s, before start=2"):
        decoded(file, start=2)
    with pytest.raises(raydl.SampleError, match="max_seconds=0.5"):
        decoded(file, max_seconds=0.5)


def test_hugging_face_columns(tmp_path):
    values = np.linspace(-1, 1, 800, dtype=np.float32)
    (tmp_path / "a.wav").write_bytes(wav(values))
    stored = [
        {"bytes": wav(values), "path": None},
        {"bytes": None, "path": str(tmp_path / "a.wav")},
    ]
    dataset = datasets.Dataset.from_dict({"audio": stored})
    dataset = dataset.cast_column("audio", datasets.Audio(decode=False))
    dataset.select([0]).to_parquet(tmp_path / "a.parquet")
    older = [{"audio": {"array": values.astype(float), "sampling_rate": 8000, "path": "a.wav"}}]
    for source in (dataset, sources.Parquet(tmp_path / "a.parquet"), older):
        assert (first_batch(source, T.DecodeAudio())["audio"].numpy() == values).all()


def test_padded_and_bucketed():
    lengths = np.random.default_rng(0).integers(100, 4000, 40)
    source = [{"audio": wav(np.full(length, 0.5))} for length in lengths]
    sampler = samplers.Bucketed(lengths, max_tokens=16_000)
    options = {"transform": T.DecodeAudio(), "collate": {"audio": collate.Padded()}}
    for batch in loader(source, 16, sampler=sampler, **options):
        assert batch["audio"].numel() <= 16_000
        assert batch["audio_mask"].sum(dim=1).tolist() == lengths[batch.indices].tolist()
        assert (batch["audio"] == 0.5 * batch["audio_mask"]).all()


def test_a_clip_and_its_sound_from_one_file(tmp_path):
    make(tmp_path / "a.mp4")
    steps = [T.Rename({"video": ["video", "audio"]}), T.DecodeVideo(), T.DecodeAudio(seconds=1)]
    batch = first_batch(sources.VideoFolder(tmp_path), *steps)
    assert batch["video"].shape == (1, 16, 3, 32, 32) and batch["audio"].shape == (1, 48_000)


@pytest.mark.parametrize("name", NAMES)
def test_a_cut_file_is_a_bad_sample(tmp_path, name):
    whole = make(tmp_path / name).read_bytes()
    with pytest.raises(raydl.SampleError, match="cut off|damaged"):
        decoded(whole[: len(whole) * 2 // 3])


def test_wav_files_whose_header_is_not_the_plain_one(tmp_path):
    values = np.random.default_rng(0).integers(-32768, 32768, 4000) / np.float32(32768)
    file = wav(values, subtype="PCM_16")
    (tmp_path / "a.wav").write_bytes(file)
    piped = ffmpeg("-i", tmp_path / "a.wav", "-f", "wav", "-")
    riff_too_short = file[:4] + (100).to_bytes(4, "little") + file[8:]
    for each in (file, piped, riff_too_short, file + b"trailing bytes"):
        assert np.array_equal(decoded(each), values)
    assert np.array_equal(decoded(file, seconds=0.1, start=0.2), values[1600:2400])
    with pytest.raises(raydl.SampleError, match="max_seconds=0.25"):
        decoded(file, max_seconds=0.25)
