"""`LogMel` against torchaudio and Whisper's feature extractor, and the sounds that it refuses."""

import os
import pickle
import warnings

import numpy as np
import pytest
import torch
import torchaudio
from transformers import WhisperFeatureExtractor

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import loader, run_script
from tests.media.files import first_batch, wav

RATE = 16_000
PADDED = {"audio": collate.Padded()}


def voice(length, channels=(), seed=0):
    time = np.arange(length) / RATE
    tone = np.sin(900 * time + 30 * np.sin(5 * time)) * np.cos(7 * time) / 3
    noise = np.random.default_rng(seed).normal(0, 0.01, (*channels, length))
    return (tone + noise).astype(np.float32)


def features(sound, step):
    return step({"audio": sound}, np.random.default_rng(0))["audio"]


def by_torchaudio(sound, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At least one mel filterbank")  # Even with its defaults.
        return torchaudio.transforms.MelSpectrogram(**options)(torch.from_numpy(sound))


SETTINGS = [
    {},
    {"n_mels": 80, "hop_length": 160, "norm": "slaney", "mel_scale": "slaney"},
    {"sample_rate": 22_050, "n_fft": 1024, "hop_length": 256, "f_max": 8000, "power": 1},
    {"sample_rate": 11_025, "n_fft": 511, "win_length": 400, "n_mels": 40, "f_min": 20},
    {"n_fft": 512, "win_length": 401, "center": False, "pad": 37, "power": 1.5},
    {"n_mels": 23, "f_min": 1200, "mel_scale": "slaney", "normalized": True},
    {"normalized": "frame_length", "pad_mode": "constant", "norm": "slaney"},
    {"pad_mode": "replicate", "window_fn": torch.hamming_window, "wkwargs": {"periodic": False}},
    {"pad_mode": "circular", "hop_length": 700, "normalized": "window", "win_length": 300},
]


@pytest.mark.parametrize("options", SETTINGS)
@pytest.mark.parametrize("channels", [(), (1,), (2,)])
def test_it_matches_torchaudio(options, channels):
    for length in (1100, 40_003):
        sound = voice(length, channels)
        theirs = by_torchaudio(sound, **options).numpy()
        ours = features(sound, T.LogMel(**options, log=None))
        assert ours.dtype == np.float32 and ours.shape == theirs.shape
        # torchaudio makes its filters in float32, which blurs their edges.
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-7 * theirs.max())


@pytest.mark.parametrize(("power", "stype"), [(2, "power"), (1, "magnitude")])
def test_the_logarithms(power, stype):
    sound = voice(9000, (2,)) * np.float32([[1], [0.001]])
    options = {"n_mels": 64, "power": power}
    mels = by_torchaudio(sound, **options)
    for top_db in (None, 70):
        ours = features(sound, T.LogMel(**options, log="db", top_db=top_db))
        theirs = torchaudio.transforms.AmplitudeToDB(stype, top_db)(mels)
        np.testing.assert_allclose(ours, theirs, atol=0.01)
    natural = features(sound, T.LogMel(**options, floor=1e-5))
    np.testing.assert_allclose(natural, mels.clamp(min=1e-5).log(), atol=1e-3)


@pytest.mark.parametrize("n_mels", [80, 128])
@pytest.mark.parametrize("seconds", [None, 30, 31])
def test_it_matches_whisper_with_its_mask(n_mels, seconds):
    lengths = [1, 159, 160, 161, 52_345, 30 * RATE - 100, 30 * RATE]
    sounds = [voice(length, seed=length) for length in lengths]
    extractor = WhisperFeatureExtractor(n_mels)
    theirs = extractor(sounds, sampling_rate=RATE, return_attention_mask=True)
    ours = first_batch(
        [{"audio": wav(sound, RATE)} for sound in sounds],
        T.DecodeAudio(seconds=seconds),
        T.LogMel.whisper(n_mels),
        collate=PADDED,
    )
    assert ours["audio"].shape == (len(sounds), n_mels, 3000)
    np.testing.assert_allclose(ours["audio"], theirs["input_features"], atol=1e-4)
    assert np.array_equal(ours["audio_mask"], theirs["attention_mask"])


def test_whisper_without_padding_and_a_sound_that_is_too_long():
    def theirs(sound, **options):
        return WhisperFeatureExtractor()(sound, sampling_rate=RATE, **options)["input_features"][0]

    sound = voice(31 * RATE + 7)
    whole = features(sound, T.LogMel.whisper(seconds=None))
    np.testing.assert_allclose(whole, theirs(sound, padding="longest", truncation=False), atol=1e-4)
    cut = features(sound, T.LogMel.whisper(truncation=True))
    np.testing.assert_allclose(cut, theirs(sound), atol=1e-4)
    with pytest.raises(raydl.SampleError, match="lasts 31.00 s.*truncation=True"):
        first_batch([{"audio": sound}], T.LogMel.whisper())


@pytest.mark.parametrize("options", SETTINGS)
def test_the_silence_that_is_skipped_changes_no_value(options):
    step = T.LogMel(**options, seconds=0.25)
    length = round(step.sample_rate / 4)
    for missing in (1, 199, 200, 201, 256, 513, 2000):
        sound = voice(length - missing)
        expected = features(np.pad(sound, (0, missing)), step)
        np.testing.assert_allclose(features(sound, step), expected, atol=1e-4)


@pytest.mark.parametrize("length", [0, 1, 100, 200, 399])
@pytest.mark.parametrize(("center", "shortest"), [(True, 201), (False, 400)])
def test_a_sound_shorter_than_a_window_is_padded_with_silence(length, center, shortest):
    sound = voice(length)
    options = {"n_mels": 20, "hop_length": 80, "center": center}
    batch = first_batch([{"audio": sound}], T.LogMel(**options, log=None), collate=PADDED)
    frames = 1 + length // 80 if center else 1
    theirs = by_torchaudio(np.pad(sound, (0, max(shortest - length, 0))), **options)
    np.testing.assert_allclose(batch["audio"][0], theirs[:, :frames], rtol=1e-3, atol=1e-9)
    assert batch["audio_mask"].tolist() == [[length > 0] * frames]
    assert features(sound, T.LogMel.whisper(seconds=None)).shape == (80, max(length // 160, 1))


def test_it_takes_the_arrays_of_other_libraries():
    step = T.LogMel(n_mels=20)
    integers = (voice(3000, (2,)) * 32768).astype(np.int16)
    stereo = integers / np.float32(32768)
    expected = features(stereo, step)
    decoded = {"array": stereo.astype(float), "sampling_rate": RATE, "path": "a.wav"}
    for sound in (integers, stereo.T, torch.from_numpy(stereo), stereo.tolist(), decoded):
        assert np.array_equal(first_batch([{"audio": sound}], step)["audio"][0], expected)
    table = sources.Table({"audio": [stereo[0], stereo[1][:2000]]})
    batch = first_batch(table, step, collate=PADDED)
    assert np.array_equal(batch["audio"][0], expected[0])
    assert batch["audio_mask"].sum(dim=1).tolist() == [16, 11]
    several = first_batch([{"audio": list(stereo)}], step)["audio"]
    assert np.array_equal(torch.cat(several), expected)
    assert features([], step) == []


@pytest.mark.parametrize(
    ("sound", "message"),
    [
        (np.float32([0, np.nan] * 300), "holds NaN"),
        (np.arange(900), "full scale is unknown"),
        (np.zeros((80, 3000), np.float32), "has shape"),
        (None, "missing"),
        (b"RIFF", "DecodeAudio reads files"),
    ],
    ids=["nan", "integers", "spectrogram", "null", "bytes"],
)
def test_what_is_no_sound_is_a_bad_sample(sound, message):
    with pytest.raises(raydl.SampleError, match=message):
        first_batch([{"audio": voice(900)}, {"audio": sound}], T.LogMel())


CD = [{"audio": wav(voice(4410), 44_100)}] * 4


def trimmed(row):
    return {"audio": row["audio"][100:]}


@pytest.mark.parametrize(
    "between",
    [
        [],
        [T.Map(trimmed)],
        [T.Map(torch.from_numpy, "audio")],
        [T.Map(lambda row: {"wave": row["audio"][5:]}), T.Rename({"wave": "audio"})],
        [T.Map(lambda rows: {"audio": rows["audio"] / 2}, batched=True)],
        [T.RandomApply([T.Cast("float64", "audio")], 1)],
    ],
    ids=["nothing", "shorter", "tensor", "renamed", "batched", "container"],
)
def test_another_rate_is_an_error_whatever_comes_between(between):
    with pytest.raises(ArgumentError, match=r"44,100 Hz.*DecodeAudio\(sample_rate=16000\)"):
        first_batch(CD, T.DecodeAudio(), *between, T.LogMel(), on_error="replace")


def halves(row):
    yield {"audio": row["audio"][:2000]}
    yield {"audio": row["audio"][2000:4000]}


@pytest.mark.parametrize("stage", [trimmed, halves, sources.batched(lambda rows: rows)])
def test_the_rate_follows_through_preprocess(stage):
    def decoded():
        return sources.Preprocess(CD, [T.DecodeAudio(), stage])

    with pytest.raises(ArgumentError, match="44,100 Hz"):
        next(iter(loader(decoded(), 2, transform=T.LogMel())))
    with pytest.raises(ArgumentError, match="44,100 Hz"):
        next(iter(loader(sources.Preprocess(decoded(), [T.LogMel()]), 2)))
    assert next(iter(loader(decoded(), 2, transform=T.LogMel(44_100))))["audio"].shape[1] == 128


def test_the_rate_that_a_sample_states():
    sound = voice(900)
    stating = [
        ({"audio": {"array": sound, "sampling_rate": 8000}}, "audio"),
        ({"audio": sound, "sample_rate": 8000}, "audio"),
        ((torch.from_numpy(sound[None]), 8000, "as in torchaudio's datasets"), 0),
    ]
    for sample, field in stating:
        with pytest.raises(ArgumentError, match="8,000 Hz"):
            first_batch([sample], T.LogMel(field=field))
        assert first_batch([sample], T.LogMel(8000, field=field))[field].shape[-1] == 5

    expected = (1, 128, 9)
    stale = [{**CD[0], "sample_rate": 44_100}]
    assert (
        first_batch(stale, T.DecodeAudio(sample_rate=RATE), T.LogMel())["audio"].shape == expected
    )
    resample = T.Map(lambda sound: {"array": sound[:1600], "sampling_rate": RATE}, "audio")
    assert first_batch(stale, T.DecodeAudio(), resample, T.LogMel())["audio"].shape == expected


def test_steps_that_do_not_fit_are_refused_when_the_loader_is_built():
    with pytest.raises(ArgumentError, match="gives 8,000 Hz, but LogMel expects 16,000"):
        loader(CD, 2, transform=[T.DecodeAudio(sample_rate=8000), T.LogMel.whisper()])
    with pytest.raises(ArgumentError, match="holds bytes, not a sound. DecodeAudio"):
        loader(CD, 2, transform=T.LogMel())


@pytest.mark.parametrize(
    "options",
    [
        {"win_length": 401},
        {"f_min": 8000},
        {"top_db": 80},
        {"log": "log10"},
        {"floor": 0},
        {"truncation": True},
        {"pad_mode": "edge"},
        {"window_fn": "hann"},
        {"wkwargs": {"periodic": False}},
        {"normalized": "yes"},
        {"norm": "htk"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_wrong_arguments(options):
    with pytest.raises((ArgumentError, TypeError), match=next(iter(options))):
        T.LogMel(**options)


IN_ANOTHER_PROCESS = """
import pickle, sys
import numpy
step, sound, expected = pickle.load(open(sys.argv[1], "rb"))
found = step({"audio": sound}, numpy.random.default_rng(0))["audio"]
assert found.tobytes() == expected.tobytes() and "torch" not in sys.modules
"""


@pytest.mark.parametrize("threads", ["1", "4"])
def test_it_needs_no_torch_and_no_thread_count_changes_a_byte(tmp_path, threads):
    step = T.Compose([T.LogMel(window_fn=torch.hamming_window), T.SpecAugment(2, 50, 2, 20)])
    sound = voice(20 * RATE)[1:]  # The copy lies at another alignment.
    (tmp_path / "work").write_bytes(pickle.dumps((step, sound, features(sound, step))))
    settings = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
    run_script(IN_ANOTHER_PROCESS, tmp_path / "work", env=os.environ | settings)
