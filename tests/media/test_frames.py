"""`sources.Frames` under `samplers.Sequences`, and the two examples."""

import os
import signal

import numpy as np
import pytest

import raydl
from examples import video as example
from raydl import samplers, sources
from raydl import transforms as T
from raydl.media.video import Decoder
from tests.helpers.support import check_resumes_anywhere, live_actors, loader, rows
from tests.media.files import error, played


@pytest.fixture
def frames(movies):
    return sources.Frames(movies)


def playing(frames, size=4, repeat=True, **options):
    sampler = samplers.Sequences(frames.lengths, repeat=repeat)
    return loader(frames, size, sampler=sampler, **options)


def test_one_pass_gives_each_frame_once_and_never_seeks(frames, monkeypatch):
    expected = [played(path, (64, 64)) for path in frames.videos]
    opened, start = [], Decoder._frames_from
    monkeypatch.setattr(Decoder, "_frames_from", lambda *given: opened.append(1) or start(*given))
    seen, made = [], playing(frames, 5, repeat=False)
    for batch in made:
        assert batch.global_size == batch.valid.sum()
        assert (batch.first == (batch.valid & (batch["frame"] == 0))).all()
        for image, video, frame in zip(*(batch[name][batch.valid] for name in batch), strict=True):
            assert error(image, expected[video][frame]) < 1
            seen.append((int(video), int(frame)))
    assert sorted(seen) == list(zip(frames.column("video"), frames.column("frame"), strict=True))
    assert len(opened) <= 16 + 5  # Reading ahead may begin the next epoch.


def test_it_resumes_at_the_same_frame_on_any_world(frames):
    steps = [T.Decode(), T.RandomResizedCrop(16)]
    check_resumes_anywhere(lambda: playing(frames, 8, transform=steps), 5)
    made = playing(frames)
    whole = [rows(batch) for batch, _ in zip(made, range(60), strict=False)]
    made.load_state_dict({**made.state_dict(), "epoch": 0, "step": 43})
    assert [rows(batch) for batch, _ in zip(made, range(17), strict=False)] == whole[43:]


def test_any_other_sampler_seeks(frames):
    some = frames.subset(range(60))
    straight = np.stack([sample["image"] for sample in some])
    for batch in loader(some, 16):
        assert np.array_equal(batch["image"], straight[batch.indices])


def test_each_reader_keeps_its_videos_and_a_killed_one_seeks(cluster, frames):
    expected = list(map(rows, playing(frames, repeat=False)))
    with playing(frames, repeat=False, readers=raydl.Readers(per_shard=2)) as made:
        assert list(map(rows, made)) == expected
        size = sum(map(os.path.getsize, frames.videos))
        assert made.metrics()["bytes_read"] < 4 * size  # Indexing, playing and reading ahead.
        made.set_epoch(0)
        seen = []
        for batch in made:
            seen.append(rows(batch))
            if batch.step == 0:
                os.kill(live_actors()["ReaderShell"][0], signal.SIGKILL)
        assert seen == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clips", "frames"])
def test_the_examples_learn_through_a_restart(cluster, movies, tmp_path, kind):
    losses = example.fit(kind, movies, str(tmp_path), 80, crash_at=45)
    assert len(losses) == 80 and np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
