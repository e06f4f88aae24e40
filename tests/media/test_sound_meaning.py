"""A sound keeps its meaning: its rate, its channels, its real length, and its place in a video."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from testbed.programs import ffmpeg
from tests.helpers.support import loader, shards
from tests.media.files import H264, decoded, first_batch, wav

PADDED = {"audio": collate.Padded()}


def sounds(*rates):
    return [{"audio": wav(np.full(rate // 10, 0.5), rate)} for rate in rates]


def as_stream(samples, tmp_path):
    for lane in range(2):
        pq.write_table(pa.Table.from_pylist(samples[lane::2]), tmp_path / f"{lane}.parquet")
    return sources.Stream(tmp_path, shuffle_buffer=0, lanes=2)


@pytest.mark.parametrize("on_error", ["raise", "replace"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_second_rate_is_refused_at_the_same_sample_on_any_world(ranks, on_error):
    source = sounds(*[8000] * 4, 8000, 8000, 8000, 44_100)
    options = {"sampler": range(8), "collate": PADDED, "on_error": on_error}
    last = shards(loader(source, 4, transform=T.DecodeAudio(), **options), ranks)[-1]
    batches = iter(last)
    assert next(batches)["audio"].shape[1] == 800
    with pytest.raises(ArgumentError, match="Sample 7 .*44,100 Hz.*8,000 Hz.*sample_rate=44100"):
        next(batches)
    resampled = first_batch(source, T.DecodeAudio(sample_rate=16_000))
    assert resampled["audio"].shape == (8, 1600)


def test_a_rank_that_sees_only_the_second_rate_refuses_it(tmp_path):
    bad = {"audio": b"no sound"}
    arrays = [{"audio": {"array": np.zeros(9), "sampling_rate": n}} for n in (8000, 44_100)]
    copy = T.Map(lambda sample: dict(sample))
    cases = [
        ([bad, *sounds(8000, 44_100, 44_100)], [T.DecodeAudio()]),
        (sounds(8000, 44_100), [copy, T.RandomApply([T.DecodeAudio(seconds=1)], 1)]),
        (as_stream(sounds(8000, 44_100), tmp_path), [T.DecodeAudio()]),
        (arrays, [T.DecodeAudio()]),
    ]
    for source, steps in cases:
        order = {"sampler": range(len(source))} if isinstance(source, list) else {}
        size = len(source) if order else 2
        second = shards(loader(source, size, transform=steps, **order), 2)[1]
        with pytest.raises(ArgumentError, match="44,100 Hz"):
            next(iter(second))


def test_readers_find_the_first_rate_where_the_driver_cannot_reach_the_files(tmp_path):
    source = sources.Table({"n": [0, 1]}, files={"audio": f"{tmp_path}/{{n}}.wav"})
    made = loader(source, 2, transform=T.DecodeAudio(), sampler=range(2))
    for number, sample in enumerate(sounds(8000, 44_100)):
        (tmp_path / f"{number}.wav").write_bytes(sample["audio"])
    with pytest.raises(ArgumentError, match=r"1\.wav.*44,100 Hz"):
        next(iter(shards(made, 2)[1]))


@pytest.mark.parametrize("kind", ["Preprocess", "Stream"])
def test_a_second_rate_is_refused_among_preprocess_functions(tmp_path, kind):
    source = as_stream(sounds(*[8000, 44_100] * 4), tmp_path)  # Each lane has one rate.
    if kind == "Preprocess":
        source = sources.Preprocess(source, [T.DecodeAudio()])
    else:
        source = sources.Stream(tmp_path, shuffle_buffer=0, lanes=2, preprocess=[T.DecodeAudio()])
    second = shards(loader(source, 2, on_error="replace"), 2)[1]
    with pytest.raises(ArgumentError, match="44,100 Hz.*8,000 Hz"):
        next(iter(second))


def test_each_field_and_each_loader_has_a_rate_of_its_own():
    narrow, wide = (sample["audio"] for sample in sounds(8000, 48_000))
    step = T.DecodeAudio(["input", "target"])
    batch = first_batch([{"input": narrow, "target": wide}] * 2, step)
    assert (batch["input"].shape, batch["target"].shape) == ((2, 800), (2, 4800))
    assert first_batch([{"input": wide, "target": wide}], step)["input"].shape == (1, 4800)
    for file in (narrow, wide):
        step({"input": file, "target": file}, np.random.default_rng(0))
    with pytest.raises(ArgumentError, match="48,000 Hz"):
        first_batch([{"audio": [narrow, wide]}], T.DecodeAudio())


def array(values, **options):
    return decoded({"array": values, "sampling_rate": 16_000}, **options)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, np.ndarray.tolist])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_an_array_may_have_its_channels_on_either_axis(channels, kind):
    planes = np.random.default_rng(0).uniform(-1, 1, (channels, 16_000)).astype(np.float32)
    for values in (planes, planes.T):
        assert np.array_equal(array(kind(values), mono=False), planes)
        np.testing.assert_allclose(array(kind(values)), planes.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("shape", [(0,), (1, 0), (0, 2)])
def test_an_empty_array_is_padded_with_silence(shape):
    assert np.array_equal(array(np.zeros(shape), seconds=1), np.zeros(16_000))


@pytest.mark.parametrize("shape", [(2, 2), (6, 2), (80, 3000), (1, 2, 500), ()])
def test_an_array_whose_axes_are_unclear_is_refused(shape):
    with pytest.raises(raydl.SampleError, match="its array has shape"):
        array(np.zeros(shape))


def test_integer_arrays_are_scaled_unless_their_full_scale_is_unknown():
    assert array(np.array([-32768, 16384], np.int16)).tolist() == [-1, 0.5]
    assert array(np.array([-(2**31), 2**30], np.int32)).tolist() == [-1, 0.5]
    assert array(np.array([0, 192], np.uint8)).tolist() == [-1, 0.5]
    assert array([0, 0]).tolist() == [0, 0]
    for widened in (json.loads("[-32768, 16384]"), np.array([-32768, 16384], np.int32)):
        with pytest.raises(raydl.SampleError, match="full scale is unknown"):
            array(widened)


TWENTY_SECONDS = [{"audio": wav(np.full((20 * 100, 2), 0.5), 100)}]
LAST_SECOND = {"start": 19, "seconds": 4}


def mask_of(*steps, **options):
    batch = first_batch(TWENTY_SECONDS, *steps, collate={"audio": collate.Padded(**options)})
    return batch["audio_mask"][0].tolist()


def test_the_mask_is_false_where_a_sound_was_padded():
    step = T.DecodeAudio(**LAST_SECOND)
    quarter = [True] * 100 + [False] * 300
    assert mask_of(step) == quarter
    assert mask_of(T.DecodeAudio(mono=False, **LAST_SECOND)) == [quarter, quarter]
    assert mask_of(T.DecodeAudio(sample_rate=200, **LAST_SECOND)) == [True] * 200 + [False] * 600
    assert mask_of(T.DecodeAudio(start="random", seconds=25)) == [True] * 2000 + [False] * 500
    assert mask_of(step, max_length=150) == quarter[:150]
    assert mask_of(step, max_length=350, keep="end") == quarter[50:]
    assert mask_of(step, side="left", multiple=256) == [False] * 112 + quarter
    assert all(mask_of(T.DecodeAudio(start=16, seconds=4)))
    assert all(mask_of(T.DecodeAudio(sample_rate=44_100, seconds=0.123)))


@pytest.mark.parametrize(
    "later",
    [
        T.Rename({"audio": ["copy", "audio"]}),
        T.Cast("float16", "audio"),
        T.Map(lambda sound: (sound - sound.mean()) / sound.std(), "audio"),
        T.Map(lambda sample: {"audio": torch.from_numpy(sample["audio"]) * 2}),
        T.Map(lambda columns: {"audio": columns["audio"] * 2}, batched=True),
    ],
    ids=["Rename", "Cast", "Map", "tensor", "batched"],
)
def test_the_mask_outlives_later_steps(later):
    assert mask_of(T.DecodeAudio(**LAST_SECOND), later) == [True] * 100 + [False] * 300


def test_the_mask_never_hides_what_a_map_has_moved_into_the_padding():
    def reversed_sound(sound):
        assert type(sound) is np.ndarray
        return sound[::-1]

    step = T.DecodeAudio(**LAST_SECOND)
    assert mask_of(step, T.Map(reversed_sound, "audio")) == [True] * 400
    assert mask_of(step, T.Map(lambda sound: sound[::2], "audio")) == [True] * 200


def test_masks_and_rates_are_the_same_through_reader_actors(cluster, tmp_path):
    samples = [{"audio": wav(np.full(100 * n, 0.5))} for n in (1, 2, 3, 9)]
    stream = as_stream([*samples, *sounds(44_100, 44_100)], tmp_path)
    options = {"transform": T.DecodeAudio(seconds=0.1), "collate": PADDED}
    with loader(stream, 2, readers=raydl.Readers(per_shard=2), **options) as made:
        batches = iter(made)
        lengths = [next(batches)["audio_mask"].sum(dim=1).tolist() for _ in range(2)]
        assert lengths == [[100, 200], [300, 800]]
        with pytest.raises(ArgumentError, match="44,100 Hz"):
            next(batches)


def clock(path, options="", sound_options=""):
    """A video whose sound, at any time, has a tenth of that time as its value."""
    picture = "-f lavfi -i testsrc2=s=32x32:r=25:d=2"
    sound = f"{sound_options} -f lavfi -i aevalsrc=t/10:s=8000:d=3"
    ffmpeg(*f"{picture} {sound} {H264} -c:a pcm_f32le {options}".split(), path)
    return path


BOTH = T.Rename({"video": ["video", "audio"]})
CLIP = T.DecodeVideo(frames=2, per_frame="numbers")


def clips_and_sounds(path, *steps, is_lazy=True):
    columns = {"numbers": [list(range(50))] * 12, "path": [str(path)] * 12}
    source = sources.Table(columns, files={"video": "{path}"})
    batch = first_batch(source if is_lazy else list(source), BOTH, *steps)
    return batch["numbers"][:, 0].numpy(), batch["audio"].numpy()


@pytest.mark.parametrize(
    ("name", "options", "sound_options", "time_of"),
    [
        ("a.mov", "", "", lambda n: n / 25),
        ("late.mkv", "-output_ts_offset 7", "", lambda n: n / 25),
        ("late-sound.mkv", "", "-itsoffset 0.5", lambda n: n / 25 - 0.5),
        ("uneven.mov", "-vf setpts=N+gt(N\\,20)*10 -fps_mode passthrough", "", None),
    ],
)
def test_a_sound_starts_with_its_clip(tmp_path, name, options, sound_options, time_of):
    path = clock(tmp_path / name, options, sound_options)
    time_of = time_of or (lambda n: (n + (n > 20) * 10) / 25)
    for start, is_lazy in ((None, True), ("random", False)):
        steps = [CLIP, T.RandomCrop(8), T.DecodeAudio(seconds=0.25, start=start)]
        numbers, heard = clips_and_sounds(path, *steps, is_lazy=is_lazy)
        assert len(set(numbers)) > 6
        times = time_of(numbers)[:, None] + np.arange(2000) / 8000
        np.testing.assert_allclose(heard * 10, times.clip(0), atol=2e-3)


def test_a_sound_that_cannot_follow_its_clip_is_refused(tmp_path):
    path = clock(tmp_path / "a.mov")
    sound = T.DecodeAudio(seconds=0.25)
    for steps in ([sound, CLIP], [CLIP, T.Map(lambda sample: sample), sound]):
        with pytest.raises(ArgumentError, match="straight after DecodeVideo"):
            clips_and_sounds(path, *steps)
    first_frames = T.DecodeVideo(frames=2, start=0)
    stated = T.DecodeAudio(seconds=0.25, start=0)
    for steps in ([sound, first_frames], [stated, CLIP], [CLIP, stated], [T.DecodeAudio(), CLIP]):
        assert not clips_and_sounds(path, *steps)[1][:, 0].any()
    other = {"video": path.read_bytes(), "audio": wav(np.arange(8000) / 8000)}
    assert not first_batch([other] * 4, T.DecodeVideo(), sound)["audio"][:, 0].any()
