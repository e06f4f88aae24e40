import itertools
import json
import pickle
import shutil

import pytest
import torch
from ray.train import DataConfig, ScalingConfig

import raydl
from examples import resume
from raydl import samplers, sources
from raydl.integrations.ray_train import fresh_start, worker
from tests.helpers.sampler_cases import ALL, BUILT_IN, LABELS, SIZE, case, noisy
from tests.helpers.support import (
    AUGMENT,
    IN_PROCESS,
    check_resumes_anywhere,
    eventually,
    loader,
    no_actors,
    rows,
    run_on,
    shards,
    trained_without_ray,
)


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("name", ALL)
def test_every_sampler_resumes_at_every_step_on_any_world(name):
    check_resumes_anywhere(lambda: case(name), 14)


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
def test_augmented_images_resume(photos, policy):
    check_resumes_anywhere(lambda: loader(photos, 8, transform=AUGMENT, last_batch=policy), 6)


@pytest.mark.filterwarnings("ignore:.*does not divide")
def test_a_chain_of_restarts_through_actors(cluster):
    expected = run_on(shards(case("uneven"), 1), 12)
    seen = []
    for world, readers in [(4, 0), (3, 0), (1, 2), (8, 0)]:
        with case("uneven", readers=raydl.Readers(per_shard=readers)) as made:
            ranks = made.streaming_split(world)
            for shard in ranks if seen else []:
                shard.load_state_dict(seen[-1][1])
            seen += run_on(ranks, 3)
            if readers:  # Into a used shard, whose readers have worked ahead.
                ranks[0].load_state_dict(seen[0][1])
                assert run_on(ranks, 5) == expected[1:6]
    assert seen == expected


@pytest.mark.parametrize("name", ALL)
def test_after_a_break_and_into_a_used_loader(name):
    made = case(name)
    expected = [rows(batch) for batch in take(case(name), 3)]
    take(made, 2)
    state = made.state_dict()
    take(made, 3), take(made, 3)
    for _ in range(2):
        made.load_state_dict(state)
        assert made.state_dict() == state
        assert rows(next(iter(made))) == expected[2]


def test_the_end_of_an_epoch_is_the_start_of_the_next():
    made = case("shuffled")
    positions = [(s["epoch"], s["step"]) for s in (made.state_dict() for _ in made)]
    assert positions[-2:] == [(0, 7), (1, 0)]


def test_set_epoch_keeps_the_saved_step_of_its_own_epoch_only():
    made = case("shuffled")
    made.set_epoch(2)
    take(made, 3)
    state = made.state_dict()
    for epoch, first in [(2, (2, 3)), (3, (3, 0))]:
        made.load_state_dict(state)
        made.set_epoch(epoch)
        batch = next(iter(made))
        assert (batch.epoch, batch.step) == first


def test_after_serves_a_consumer_that_fetches_ahead():
    shard = case("shuffled", meta=["epoch", "step"]).iterator()
    batches = shard.iter_torch_batches(drop_last=True)
    held, states = zip(*[(batch, batches.state_dict()) for batch in batches], strict=True)
    for batch, state in zip(held, states, strict=True):
        assert shard.state_dict(after=batch) == shard.state_dict(after=dict(batch)) == state
    batches.load_state_dict(states[1])
    assert next(iter(batches)).step == 2
    with pytest.raises(TypeError, match="meta="):
        shard.state_dict(after={"x": 1})


@pytest.mark.parametrize("name", BUILT_IN)
def test_resuming_reads_no_skipped_sample(name):
    read = []
    made = loader(sources.Function(lambda i: read.append(i) or i, SIZE), 8, sampler=ALL[name]())
    made.load_state_dict({**made.state_dict(), "epoch": 1000, "step": 2})
    assert next(iter(made)).indices.tolist() == read == made.plan(1000)[2].tolist()


def test_the_data_may_move_but_not_change(folder, tmp_path):
    made = loader(sources.ImageFolder(folder), 8, transform=AUGMENT)
    batches = iter(made)
    next(batches)
    state = made.state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    again = loader(sources.ImageFolder(moved), 8, transform=AUGMENT)
    again.load_state_dict(state)
    assert list(map(rows, again)) == list(map(rows, batches))

    (moved / "cat/004.jpg").rename(moved / "cat/005.jpg")
    with pytest.raises(raydl.StateMismatchError, match="source was ImageFolder"):
        loader(sources.ImageFolder(moved), 8).load_state_dict(state)


class Versioned(list):
    fingerprint = "v1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"global_batch_size": 4}, "global_batch_size was 8 and is now 4"),
        ({"sampler": samplers.Shuffled()}, r"sampler was Balanced\(.* and is now Shuffled"),
        ({"sampler": samplers.Balanced(LABELS, per_class=2)}, "per_class=1.*per_class=2"),
        ({"sampler": samplers.Balanced(LABELS[::-1])}, "sampler was"),
        ({"source": Versioned(range(SIZE))}, r"source was Function.*Versioned\(fingerprint=v1"),
        ({"source": sources.Function(noisy, 61), "sampler": None}, "length was 60 and is now 61"),
    ],
)
def test_a_different_run_is_refused_by_name(change, message):
    options = {"source": sources.Function(noisy, SIZE), "sampler": samplers.Balanced(LABELS)}
    options |= {"global_batch_size": 8, "readers": IN_PROCESS}
    state = {**raydl.Loader(**options).state_dict(), "epoch": 2, "step": 3}
    other = raydl.Loader(**options | change)
    with pytest.raises(raydl.StateMismatchError, match=message + ".*strict=False"):
        other.load_state_dict(state)
    with pytest.warns(raydl.RaydlWarning, match=message):
        other.load_state_dict(state, strict=False)
    batch = next(iter(other))
    assert (batch.epoch, batch.step) == (2, 0)


def test_other_versions_and_other_things_are_refused():
    made = case("shuffled")
    state = made.state_dict()
    for wrong, message in [
        ({**state, "format_version": 5}, "format_version 5.*Upgrade"),
        ({**state, "order_version": 2}, "order_version was 2 and is now 1"),
        ({**state, "step": -1}, "'step'"),
        ({"data": state}, "not what a raydl state_dict"),
        (json.dumps(state), "not what a raydl state_dict"),
    ]:
        with pytest.raises(raydl.StateMismatchError, match=message):
            made.load_state_dict(wrong)


def test_starting_over_despite_a_checkpoint_is_refused(monkeypatch):
    sent = pickle.dumps(case("shuffled").iterator())
    before_any_checkpoint = pickle.loads(sent)
    monkeypatch.setattr(fresh_start, "_may_train", set())
    monkeypatch.setattr(worker, "has_checkpoint", lambda: True)
    fresh = pickle.loads(sent)
    with pytest.raises(raydl.RaydlError, match=r"load_state_dict.*set_epoch"):
        next(iter(fresh))
    fresh.set_epoch(0)
    assert next(iter(fresh)).step == 0
    restored = pickle.loads(sent)
    restored.load_state_dict(restored.state_dict())
    next(iter(restored)), next(iter(before_any_checkpoint))


@pytest.mark.parametrize(
    ("restored", "read", "refused"),
    [
        (["train"], ["val", "train"], []),
        ([], ["val", "testSet", "train_eval", "train"], ["train"]),
        ([], ["coco_val2017", "intervals", "flowers"], ["intervals"]),
        (["photos"], ["flowers", "photos"], []),
        (["train_a"], ["train_a", "train_b", "validation"], ["train_b"]),
    ],
)
def test_only_training_shards_must_be_restored(monkeypatch, restored, read, refused):
    monkeypatch.setattr(worker, "has_checkpoint", lambda: True)
    monkeypatch.setattr(fresh_start, "_may_train", set())
    (sent,) = DataConfig().configure({name: case("shuffled") for name in read}, 1, None, ["node"])
    arrived = pickle.loads(pickle.dumps(sent))
    for name in restored:
        arrived[name].load_state_dict(arrived[name].state_dict())
    for name in read:
        if name in refused:
            with pytest.raises(raydl.RaydlError, match=f"the shard of '{name}' would start"):
                next(iter(arrived[name]))
            arrived[name].set_epoch(0)
        assert next(iter(arrived[name])).step == 0


@pytest.mark.slow
def test_ray_train_restarts(cluster, tmp_path):
    made = resume.make_loader(IN_PROCESS)
    two = ScalingConfig(num_workers=2)
    final = resume.fit(resume.make_loader(), str(tmp_path), two, resume.crash_at(18))
    assert final["seen"] == [b.tolist() for epoch in range(3) for b in made.plan(epoch)]
    torch.testing.assert_close(final["model"], trained_without_ray(made, 2), rtol=0, atol=0)
    eventually(no_actors)
