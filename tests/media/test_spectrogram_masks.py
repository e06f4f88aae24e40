"""The real frames of a spectrogram are known to `SpecAugment`, and to `Padded` after any step."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torchaudio

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import check_resumes_anywhere, loader, rows
from tests.media.files import first_batch, wav

BANDS = 12
REAL = [5, BANDS, 30, 41]  # In frames. One spectrogram is square, and 41 frames are 0.5 seconds.
MEL = T.LogMel(8000, hop_length=100, n_mels=BANDS)
HALF_A_SECOND = T.DecodeAudio(seconds=0.5)
PADDED = {"audio": collate.Padded()}


def noise(frames, channels=()):
    return np.random.default_rng(frames).normal(0, 0.1, ((frames - 1) * 100, *channels))


SOUNDS = [{"audio": wav(noise(frames)), "frames": frames} for frames in REAL]


def require_masks(batch, name="audio"):
    mask = batch[f"{name}_mask"]
    assert torch.equal(mask, torch.arange(mask.shape[1]) < batch["frames"][:, None])


@pytest.mark.parametrize("decode", [T.DecodeAudio(), HALF_A_SECOND], ids=["whole", "padded"])
@pytest.mark.parametrize(
    ("later", "shape"),
    [
        ([], (BANDS, 41)),
        ([T.SpecAugment(2, 9, 2, 4)], (BANDS, 41)),
        ([T.Rename({"audio": ["other", "audio"]}), T.Select(["audio", "frames"])], (BANDS, 41)),
        ([T.RandomChoice([T.SpecAugment(1, 9, 0, 0), T.Cast("float32", "audio")])], (BANDS, 41)),
        ([T.Map(lambda x: x + np.random.normal(0, 0.1, x.shape), "audio")], (BANDS, 41)),
        ([T.Map(lambda x: torch.from_numpy(x)[None], "audio")], (1, BANDS, 41)),
        ([T.Map(lambda x: np.concatenate([x, -x]), "audio")], (2 * BANDS, 41)),
        ([T.Map(lambda x: x.T / 2, "audio"), T.SpecAugment(2, 9, 2, 4)], (41, BANDS)),
        ([T.Map(lambda x: {**x, "audio": [2 * a for a in x["audio"]]}, batched=True)], (BANDS, 41)),
        (
            [
                T.Map(lambda row: {"mel": row["audio"] + 1, "frames": row["frames"]}),
                T.Rename({"mel": "audio"}),
            ],
            (BANDS, 41),
        ),
    ],
)
def test_the_mask_is_per_frame_after_any_step(decode, later, shape):
    batch = first_batch(SOUNDS, decode, MEL, *later, collate=PADDED)
    assert batch["audio"].shape == (4, *shape)
    require_masks(batch)


def test_padding_changes_no_real_value_and_takes_its_options():
    def padded(decode=HALF_A_SECOND, later=(), **options):
        collator = collate.Padded(**options)
        batch = first_batch(SOUNDS, decode, MEL, *later, collate=collator)
        return batch["audio"], batch["audio_mask"]

    values, mask = padded(T.DecodeAudio(), value=-7, side="left", multiple=16)
    assert values.shape == (4, BANDS, 48) and mask[:, -1].all()
    for sound, row, is_real in zip(SOUNDS, values, mask, strict=True):
        assert torch.equal(row[:, is_real], first_batch([sound], T.DecodeAudio(), MEL)["audio"][0])
        assert (row[:, ~is_real] == -7).all()
    assert padded(max_length=20)[1].sum(dim=1).tolist() == [5, 12, 20, 20]
    assert padded(max_length=20, keep="end")[1].sum(dim=1).tolist() == [0, 0, 9, 20]
    assert padded(dims=[-1])[1].sum(dim=1).tolist() == REAL
    cropped = padded(T.DecodeAudio(), [T.Map(lambda x: x[:, :20], "audio")])
    assert cropped[1].sum(dim=1).tolist() == [5, 12, 20, 20]


def test_channels_share_a_mask_and_must_be_equally_many():
    stereo = [{"audio": wav(noise(frames, (2,))), "frames": frames} for frames in REAL]
    steps = [T.DecodeAudio(mono=False, seconds=0.5), MEL]
    batch = first_batch(stereo, *steps, collate=PADDED)
    assert batch["audio"].shape == (4, 2, BANDS, 41)
    require_masks(batch)
    with pytest.raises(ArgumentError, match=r"frames of shape \(1, 12\).*mono=True"):
        first_batch([*stereo, *SOUNDS], *steps, collate=PADDED)


def louder(row):
    assert type(row["audio"]) is np.ndarray
    row["audio"] = row["audio"] * 2
    return row


def twice(row):
    yield row
    yield row


BACKWARDS = sources.batched(lambda rows: rows.take(list(range(len(rows)))[::-1]), rows=4)


@pytest.mark.parametrize("stage", [louder, twice, BACKWARDS, T.Map(louder)])
@pytest.mark.parametrize("in_stages", [1, 2, 3, 4])
def test_the_mask_follows_through_preprocess(stage, in_stages):
    steps = [HALF_A_SECOND, MEL, T.SpecAugment(2, 9, 2, 4), T.Map(louder)]
    stages = [each for step in steps[:in_stages] for each in (step, stage)]
    source = sources.Preprocess(SOUNDS, stages, shuffle_buffer=8, lanes=1)
    batch = next(iter(loader(source, 4, transform=steps[in_stages:], collate=PADDED)))
    assert batch["audio"].shape == (4, BANDS, 41)
    require_masks(batch)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_mask_follows_through_streams_within_streams(kind):
    inner = sources.Preprocess(SOUNDS, [HALF_A_SECOND, MEL, T.Map(kind, "audio")])
    outer = sources.Preprocess(sources.Mix([inner, inner]), [twice])
    require_masks(next(iter(loader(outer, 4, collate=PADDED))))


def test_a_batched_stage_that_would_lose_the_mask_is_refused():
    def doubled(rows):
        return pa.table({"audio": [np.multiply(each, 2) for each in rows["audio"].to_pylist()]})

    with pytest.raises(ArgumentError, match=r"Map\(fn, batched=True\)"):
        next(iter(loader(sources.Preprocess(SOUNDS, [HALF_A_SECOND, sources.batched(doubled)]), 4)))


def augmented(**options):
    steps = [HALF_A_SECOND, MEL, T.SpecAugment(2, 9, 2, 4)]
    return loader(SOUNDS * 4, 8, transform=steps, collate=PADDED, **options)


def test_it_is_the_same_on_any_world_and_after_any_resume():
    check_resumes_anywhere(augmented, 3, worlds=(2, 8))


def test_reader_actors_give_the_same(cluster):
    with augmented(readers=raydl.Readers(per_shard=2)) as made:
        assert list(map(rows, made)) == list(map(rows, augmented()))


def test_only_real_frames_are_masked_and_counted():
    plain = first_batch(SOUNDS * 16, HALF_A_SECOND, MEL)["audio"].numpy()
    masked = first_batch(SOUNDS * 16, HALF_A_SECOND, MEL, T.SpecAugment(3, 20, 1, 4))["audio"]
    for before, after, real in zip(plain, masked.numpy(), REAL * 16, strict=True):
        changed = before != after
        assert not changed[:, real:].any() and changed.any()
        np.testing.assert_allclose(after[changed], before[:, :real].mean(), atol=1e-5)
    assert len({row.numpy().tobytes() for row in masked[3::4]}) == 16

    narrow = T.SpecAugment(1, 100, 0, 0, p=0.2, zero_masking=True)
    zeros = first_batch([SOUNDS[2]] * 64, HALF_A_SECOND, MEL, narrow)["audio"] == 0
    assert set(zeros.all(dim=1).sum(dim=1).tolist()) == set(range(6))  # A fifth of 30, not of 41.


@pytest.mark.parametrize("arguments", [(1, 12, 0, 0), (2, 9, 2, 5), (1, 30, 1, 9, True, 0.4)])
def test_masks_fall_as_torchaudio_draws_them(arguments):
    count = 3000
    ones = np.ones((count, 10, 24), np.float32)
    torch.manual_seed(0)
    theirs = torchaudio.transforms.SpecAugment(*arguments, zero_masking=True)(torch.tensor(ones))
    ours = first_batch([{"audio": ones[0]}] * count, T.SpecAugment(*arguments, zero_masking=True))
    assert (ours["audio"].mean(dim=0) - theirs.mean(dim=0)).abs().max() < 0.05
    assert abs(ours["audio"].mean() - theirs.mean()) < 0.01


def test_channels_and_fields_draw_apart_and_the_source_stays_as_it_is():
    ones = np.ones((2, 40, 200), np.float32)

    def masked(**options):
        step = T.SpecAugment(4, 30, 2, 9, zero_masking=True, field=["a", "b"], **options)
        return first_batch([{"a": ones}], T.Rename({"a": ["a", "b"]}), step)

    apart, together = masked(), masked(iid_masks=False)
    assert not torch.equal(*apart["a"][0]) and not torch.equal(apart["a"], apart["b"])
    assert torch.equal(*together["a"][0]) and not together["a"].all()
    assert ones.all()


def test_it_changes_no_other_draw():
    steps = [T.RandomApply([T.Map(lambda n: -n, "frames")]), T.Map(lambda _: np.random.rand(), "n")]
    source = [{"audio": np.ones((9, 9)), "frames": 1, "n": 0}] * 16
    before = first_batch(source, *steps)
    after = first_batch(source, T.SpecAugment(1, 5, 1, 5), *steps)
    assert torch.equal(before["frames"], after["frames"]) and torch.equal(before["n"], after["n"])


def test_a_sound_is_no_spectrogram():
    step = T.SpecAugment(1, 5, 1, 5)
    with pytest.raises(ArgumentError, match="Put LogMel before it"):
        loader(SOUNDS, 2, transform=[T.DecodeAudio(), step])
    with pytest.raises(raydl.SampleError, match="channels of a sound"):
        first_batch(SOUNDS, T.DecodeAudio(mono=False), step)


@pytest.mark.parametrize("decode", [T.DecodeAudio(), HALF_A_SECOND], ids=["whole", "padded"])
@pytest.mark.parametrize("mean", [np.float32([-4]), np.arange(BANDS, dtype=np.float32)])
def test_normalize_works_on_the_bands(decode, mean):
    before = first_batch(SOUNDS, decode, MEL, collate=PADDED)
    after = first_batch(SOUNDS, decode, MEL, T.Normalize(mean, 2, field="audio"), collate=PADDED)
    require_masks(after)
    real = [batch["audio"].mT[batch["audio_mask"]].numpy() for batch in (before, after)]
    np.testing.assert_allclose(real[1], (real[0] - mean) / 2, atol=1e-5)


def test_steps_that_are_called_on_their_own_pass_on_rates_and_masks():
    rng = np.random.default_rng(0)
    decoded = [HALF_A_SECOND(sound, rng) for sound in SOUNDS]
    assert type(decoded[0]["audio"].max()) is np.float32
    assert type(decoded[0]["audio"] * 2) is np.ndarray
    require_masks(collate.Padded()([MEL(sound, rng) for sound in decoded]))
    with pytest.raises(raydl.RaydlError, match="8,000 Hz"):
        T.LogMel()(decoded[0], rng)
