"""Replies, deaths, seeks and interrupts in seeded orders, with fake processes and a fake clock."""

import itertools
import random
import threading
import traceback

import numpy as np
import pytest

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from raydl.runtime import group_size
from raydl.runtime.crash_search import CrashSearch, Marker
from tests.helpers.fakes import Crash, FakeProcess, Stuck
from tests.helpers.streams import numbers, stream, write_numbers
from tests.helpers.support import (
    AUGMENT,
    eventually,
    global_batches,
    loader,
    rows,
    shards,
    write_photos,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not divide|gets a filler)")


def in_order(source, batch_size=4, **options):
    readers = raydl.Readers(per_shard=1)
    return loader(source, batch_size, sampler=samplers.Sequential(), readers=readers, **options)


@pytest.fixture(params=["photos", "table", "large", "stream", "endless"])
def build(request, photos, tmp_path):
    """Builds one kind of loader, given its readers."""
    options = {}
    if request.param == "photos":  # Readers take turns, and collate each step.
        source = photos
        options = {"transform": AUGMENT}
    elif request.param == "table":  # Many steps travel uncut.
        source = sources.Table({"n": np.arange(403)})
    elif request.param == "large":  # Through shared memory and the transfer thread.
        source = sources.Function(lambda index: np.full(1 << 16, index, np.uint8), 50)
    else:  # Readers divide each step.
        files = write_numbers(tmp_path, [50, 3, 41, 0, 64, 17])
        source = sources.Stream(
            files, shuffle_buffer=16, lanes=4, repeat=request.param == "endless"
        )
    return lambda readers: loader(source, 6, readers=readers, **options)


def steps_of(made):
    for batch in itertools.chain.from_iterable(itertools.repeat(made)):
        yield (batch.epoch, batch.step, rows(batch)), made.state_dict()


@pytest.mark.parametrize("seed", range(4))
def test_nothing_that_befalls_the_readers_changes_a_batch_or_a_state(world, build, seed):
    calm = build(raydl.Readers(per_shard=0))
    first_state = calm.state_dict()
    expected = list(itertools.islice(steps_of(calm), 80))
    states = [first_state, *(state for _, state in expected)]
    chance = world.chance = random.Random(seed)
    kills = []
    may_strike = True

    def strike():
        nonlocal may_strike
        if not may_strike or chance.random() > 0.06:
            return
        may_strike = chance.random() < 0.5  # Often again, during the recovery.
        event = chance.choice(["one", "one", "all", "freeze", "coordinator", "Ctrl-C"])
        readers = world.readers()
        if event == "Ctrl-C":
            raise KeyboardInterrupt
        if event == "coordinator":
            world.kill_coordinators()
        elif event == "freeze":
            # Until its first reply, a frozen reader cannot be told from one that is starting.
            for reader in [each for each in readers if each.has_told_its_pid][:1]:
                reader.is_frozen = True
        else:
            for reader in chance.sample(readers, len(readers))[: 1 if event == "one" else None]:
                reader.kill()
                kills.append(reader)

    readers = raydl.Readers(per_shard=1 + seed % 3, prefetch=chance.randint(1, 3))
    with build(readers) as made:
        steps = steps_of(made)
        number = 0
        for _ in range(120):
            if number == len(expected) or chance.random() < 0.04:
                number = chance.randrange(len(expected))
                made.load_state_dict(states[number])
                steps = steps_of(made)
            if chance.random() < 0.5:
                world.pause(601 if chance.random() < 0.04 else 0)
            may_strike = True
            world.on_wait = strike
            try:
                assert next(steps) == expected[number]
                number += 1
            except KeyboardInterrupt:
                made.load_state_dict(made.state_dict())
                steps = steps_of(made)
        frozen = [process for process in world.processes if process.is_frozen]
        assert made.metrics()["restarts"] <= len({*kills, *frozen})
    assert not world.readers() and not world.coordinators


@pytest.mark.parametrize(("ranks", "readers"), [(1, 2), (2, 1), (2, 2), (3, 1), (4, 0)])
def test_the_one_rule(world, photos, ranks, readers):
    transform = [*AUGMENT, T.Normalize(0.4, 0.3)]
    alone = shards(loader(photos, 8, transform=transform), 1)
    with loader(photos, 8, transform=transform, readers=raydl.Readers(per_shard=readers)) as made:
        split = made.streaming_split(ranks)
        for _ in range(3):
            assert [len(shard) for shard in split] == [4] * ranks
            assert list(global_batches(split)) == list(global_batches(alone))
        assert (len(world.readers()), len(world.coordinators)) == (ranks * readers, 1)
    assert not world.readers() and not world.coordinators


@pytest.mark.parametrize("readers", [0, 1])
def test_batches_are_the_caller_s(world, photos, readers):
    large = [T.Decode(), T.RandomCrop(200, pad_if_needed=True)]  # Large enough to be pooled.
    expected = loader(photos, 4, transform=large)
    with loader(photos, 4, transform=large, readers=raydl.Readers(per_shard=readers)) as made:
        held = []
        for _ in range(4):
            for batch, twin in zip(made, expected, strict=True):
                assert rows(batch) == rows(twin)
                if batch.step % 3 == 0:
                    held.append((batch["image"][1:], twin["image"][1:].clone()))
                else:
                    batch["image"].zero_(), batch["label"].fill_(9), batch.indices.fill_(0)
        assert all(view.equal(copy) for view, copy in held)

        made.set_epoch(2), expected.set_epoch(2)  # Jumps and breaks discard what was prefetched.
        for _ in range(2):
            assert rows(next(iter(made))) == rows(next(iter(expected)))


def crash_at_six(value):
    if (value["n"] if isinstance(value, dict) else value) == 6:
        raise Crash
    return value


def test_a_sample_that_crashes_its_reader_is_found(world, tmp_path):
    with in_order(sources.Function(crash_at_six, 12), on_error="replace") as made:
        batches = iter(made)
        assert next(batches).step == 0
        with pytest.raises(raydl.SampleError, match="Sample 6 .*ends its reader's process"):
            next(batches)
        assert " 4 restarts" in made.stats()
        assert next(iter(made)).epoch == 1
    loading = {"readers": raydl.Readers(per_shard=1)}
    source = sources.Stream(
        write_numbers(tmp_path, [300]), shuffle_buffer=0, preprocess=in_a_reader
    )
    with loader(source, 4, **loading) as made:
        with pytest.raises(raydl.SampleError, match="Sample 7 .*000.jsonl"):  # Its line.
            list(made)


def in_a_reader(row):
    """The loader looks at a stream's first rows in its own process."""
    return crash_at_six(row) if FakeProcess.running else row


def test_deaths_without_a_guilty_sample_end_in_an_error(world):
    world.on_wait = lambda: [reader.kill() for reader in world.readers()]
    with in_order(range(8)) as made:
        with pytest.raises(raydl.RaydlError, match="died 12 times at epoch 0, step 0.*was killed"):
            list(made)
        world.on_wait = lambda: None
        assert len(list(made)) == 2


@pytest.mark.parametrize("guilty", [0, 63, 64, 65, 1000, 123_456, 999_999])
@pytest.mark.parametrize("left", [lambda row: 1, lambda row: 10**6 - row], ids=["rows", "blocks"])
def test_the_search_for_a_crash_takes_few_runs_and_few_reports(guilty, left):
    search, reports = CrashSearch(), []
    for _ in range(8):
        if 0 in search.watched:
            marker, row = Marker(search.watched[0], reports.append), 0
            while row <= guilty:
                row += marker(row + 7, left(row))
        search.note_death(0, reports[-1] if reports else None)
        if search.culprit is not None:
            break
    assert search.culprit == guilty + 7 and len(reports) < 1000


def test_losing_every_reader_at_once_is_one_event(world, monkeypatch):
    monkeypatch.setattr(group_size, "_PLAIN_STEPS_A_CALL", 8)  # Or all may be read by then.
    with loader(range(4000), 4, readers=raydl.Readers(per_shard=12)) as made:
        batches = iter(made)
        seen = [next(batches).indices.tolist() for _ in range(30)]
        for reader in world.readers():
            reader.kill()
        while not made.metrics()["restarts"]:
            seen.append(next(batches).indices.tolist())
        assert made.metrics()["restarts"] == len(world.readers()) == 12
        seen += [batch.indices.tolist() for batch in batches]
        assert seen == [indices.tolist() for indices in made.plan()]
        assert made.metrics()["restarts"] == 12


def test_two_readers_of_a_stream_that_die_together_start_no_search(world, tmp_path):
    files = write_numbers(tmp_path, [300, 300])
    expected = numbers(stream(files, 4, lanes=2, preprocess=dict))
    loading = {"readers": raydl.Readers(per_shard=2)}
    with stream(files, 4, loading, lanes=2, preprocess=dict) as made:
        batches = iter(made)
        seen = numbers([next(batches)])
        for reader in world.readers():
            reader.kill()
        assert seen + numbers(batches) == expected and made.metrics()["restarts"] == 2
    assert not world.markers


def test_a_frozen_reader_of_a_stream_is_replaced_within_seconds(world, tmp_path):
    lines = sources.Stream(write_numbers(tmp_path, [100] * 4), shuffle_buffer=64, lanes=4)
    expected = list(map(rows, loader(lines, 8, last_batch="drop").shard(1, 2)))
    with loader(lines, 8, last_batch="drop", readers=raydl.Readers(per_shard=2)) as made:
        shard = made.shard(1, 2)
        batches = map(rows, shard)
        seen = [next(batches)]
        killed, frozen = world.readers()
        killed.kill()
        frozen.is_frozen = True
        began = world.now
        assert seen + list(batches) == expected and world.now - began < 3
        assert (shard.metrics()["readers"], shard.metrics()["restarts"]) == (2, 2)


class Peculiar(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def a_user_s_function(index):
    raise Peculiar("no", index)


def test_an_error_carries_the_user_s_traceback(world):
    with in_order(sources.Function(a_user_s_function, 4)) as made:
        with pytest.raises(raydl.SampleError, match="Sample 0 is bad: Peculiar: no 0") as caught:
            list(made)
    assert "in a_user_s_function" in "".join(traceback.format_exception(caught.value))


def test_an_error_arrives_at_its_step_with_its_own_type(world, tmp_path):
    write_photos(tmp_path, {"a": 9})
    (tmp_path / "a/006.jpg").write_bytes(b"<html>")
    with in_order(sources.ImageFolder(tmp_path), 2, transform=AUGMENT) as made:
        for _ in range(2):
            steps = []
            with pytest.raises(raydl.SampleError, match="006.jpg") as caught:
                steps.extend(batch.step for batch in made)
            assert steps == [0, 1, 2] and type(caught.value) is raydl.SampleError


def test_stuck_code_and_ctrl_c_leave_the_loader_usable(world, tmp_path):
    def stuck(index):
        if index == 5 and (tmp_path / "stuck").exists():
            raise Stuck
        return index

    def interrupt():
        world.on_wait = lambda: None
        raise KeyboardInterrupt

    (tmp_path / "stuck").touch()
    with in_order(sources.Function(stuck, 8)) as made:
        batches = iter(made)
        next(batches)
        world.on_wait = interrupt
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        made.load_state_dict(made.state_dict())
        pid = world.readers()[0].pid
        awaited = rf"step 1 of rank 0 \(samples 4, 5, 6, 7\) from reader 0, process {pid}"
        began = world.now
        with (
            pytest.warns(raydl.RaydlWarning, match=f"60 s so far .*{awaited}"),
            pytest.raises(TimeoutError, match=awaited),
        ):
            list(made)
        assert world.now - began == pytest.approx(300, abs=1)
        (tmp_path / "stuck").unlink()
        assert [batch["item"].tolist() for batch in made] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_paused_consumer_holds_only_its_prefetch(world):
    with in_order(sources.Function(lambda _: np.zeros(7 << 19, np.uint8), 400)) as made:
        batches = iter(made)
        for _ in range(5):
            next(batches)
            world.pause(1)
        assert world.readers()[0].reads == 5 + 2


class Scaled:
    factor = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.factor


def test_changes_to_a_dataset_reach_the_readers_and_their_successors(world):
    dataset = Scaled()
    with in_order(dataset) as made:
        shard = made.shard(0, 1)
        assert [batch["item"].tolist() for batch in shard] == [[0, 1, 2, 3]]
        dataset.factor = 10
        for _ in range(20):
            assert [batch["item"].tolist() for batch in shard] == [[0, 10, 20, 30]]
            for reader in world.readers():
                reader.kill()
        assert len(world.processes) - 1 == shard.metrics()["restarts"] > 0


@pytest.mark.parametrize("per_shard", [0, 1])
def test_closing_leaves_no_thread(world, photos, per_shard):
    before = set(threading.enumerate())
    readers = raydl.Readers(per_shard=per_shard, threads=2)
    with loader(photos, 16, transform=AUGMENT, sampler=samplers.Blocks(), readers=readers) as made:
        list(made)
        assert set(threading.enumerate()) - before
    eventually(lambda: not set(threading.enumerate()) - before)
