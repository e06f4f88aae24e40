"""A file gives the samples that soundfile or ffmpeg reads from it: no more, and no fewer."""

import io
import struct

import numpy as np
import pytest
import soundfile

import raydl
from testbed.programs import ffmpeg
from tests.media.files import decoded


def written(kind, subtype=None, length=12_345, rate=16_000, channels=2):
    time = np.arange(length)[:, None] / rate
    tones = 0.4 * np.sin(2 * np.pi * time * (300 + 90 * np.arange(channels)))
    clicks = np.random.default_rng(0).normal(0, 0.05, tones.shape) * (np.sin(40 * time) > 0.9)
    file = io.BytesIO()
    soundfile.write(file, tones + clicks, rate, subtype, format=kind)
    return file.getvalue()


def check_against_soundfile(file):
    expected = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].T
    ours = decoded(file, mono=False)
    assert ours.shape == expected.shape
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    "form",
    [
        *("NIST PCM_16", "NIST PCM_24", "NIST ULAW", "NIST ALAW", "AU PCM_16", "AU ULAW"),
        *("CAF PCM_16", "CAF ALAC_16", "RF64 PCM_16", "W64 FLOAT", "WAVEX PCM_24", "AIFF FLOAT"),
        *("FLAC PCM_24", "OGG VORBIS", "MP3 MPEG_LAYER_III"),
    ],
)
def test_what_soundfile_writes_is_read_whole_or_found_cut(form):
    file = written(*form.split())
    check_against_soundfile(file)
    with pytest.raises(raydl.SampleError, match="cut off|damaged"):
        decoded(file[: len(file) * 2 // 3])


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_ogg_vorbis_of_any_length(rate):
    for length in (1, 100, 1024, 16_000, 16_001, 100_000):
        check_against_soundfile(written("OGG", "VORBIS", length, rate))


@pytest.mark.parametrize("form", ["AU G721_32", "WAV G721_32", "AU G723_24", "CAF ALAC_32"])
def test_what_ffmpeg_would_decode_to_noise_is_refused(form):
    with pytest.raises(raydl.SampleError, match="Convert the file with soundfile"):
        decoded(written(*form.split(), channels=1))


def ape_tag(items):
    size = len(items) + 32
    return items + struct.pack("<8s4I8x", b"APETAGEX", 2000, size, 1, 0)


ID3V1 = b"TAG" + bytes(125)
ENDINGS = {
    "a zero": bytes(1),
    "zeros": bytes(1000),
    "many zeros": bytes(1 << 16),
    "ones": b"\xff" * 3000,
    "noise": np.random.default_rng(0).bytes(500),
    "ID3": ID3V1,
    "zeros and ID3": bytes(2000) + ID3V1,
    "lyrics": b"LYRICSBEGIN" + b"x" * 500 + b"000511LYRICS200" + ID3V1,
    "APE with frames in it": ape_tag(b"cover" + written("MP3")[-2000:]) + ID3V1,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_follows_the_last_frame_of_an_mp3_is_no_sound(ending):
    file = written("MP3", rate=44_100, length=44_100)
    check_against_soundfile(file)
    for options in ({}, {"seconds": 0.5}, {"seconds": 1, "start": 0.5}):
        assert np.array_equal(decoded(file + ENDINGS[ending], **options), decoded(file, **options))


def test_an_mp3_without_a_xing_header_may_be_padded_too():
    file = ffmpeg("-i", "-", "-write_xing", 0, "-f", "mp3", "-", given=written("WAV"))
    expected = np.frombuffer(ffmpeg("-i", "-", "-f", "f32le", "-", given=file), np.float32)
    for ending in ENDINGS.values():
        ours = decoded(file + ending, mono=False)
        np.testing.assert_allclose(ours, expected.reshape(-1, 2).T, atol=1e-4)


@pytest.mark.parametrize("kind", ["MP3", "FLAC", "OGG"])
def test_a_hole_in_the_middle_is_damage(kind):
    file = written(kind, length=160_000)
    middle = len(file) // 2
    with pytest.raises(raydl.SampleError, match="damaged"):
        decoded(file[:middle] + bytes(2000) + file[middle + 2000 :])
