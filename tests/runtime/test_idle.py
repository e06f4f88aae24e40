"""The processes of a loader that nobody reads end, and start again unnoticed."""

import gc
import itertools
import math
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import raydl
from raydl import samplers, sources
from raydl.runtime import idle
from tests.helpers.streams import numbers, split, stream, write_numbers
from tests.helpers.support import AUGMENT, eventually, loader, rows

TWO = raydl.Readers(per_shard=2)


def test_readers_and_coordinator_end_after_ten_minutes_and_the_batches_go_on(world):
    expected = list(map(rows, loader(range(400), 4)))
    with loader(range(400), 4, readers=TWO) as made:
        batches = map(rows, made)
        seen = []
        for _ in range(3):  # Each use starts the time anew.
            seen.append(next(batches))
            world.pause(599)
        assert (len(world.processes), len(world.readers()), len(world.coordinators)) == (2, 2, 1)
        world.pause(2)
        assert not world.readers() and not world.coordinators
        assert made.state_dict()["step"] == 3 and len(made) == 100 and not world.readers()
        assert seen + list(batches) == expected
        assert len(world.processes) == 4 and made.metrics()["restarts"] == 0
        world.pause(601)
        assert not world.readers()


def test_batches_in_shared_memory_outlive_their_idle_readers(world):
    source = sources.Function(lambda index: np.full(1 << 18, index, np.uint8), 12)
    with loader(source, 2, sampler=samplers.Sequential(), readers=TWO) as made:
        held = []
        for batch in made:
            held.append(batch["item"])
            world.pause(601)
        assert made.metrics()["transport"] == "shared memory"
    assert [each.unique().tolist() for each in held] == [[n, n + 1] for n in range(0, 12, 2)]


class Scaled:
    factor = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.factor


def test_a_change_to_the_dataset_still_waits_for_the_next_pass(world):
    dataset = Scaled()
    with loader(dataset, 2, sampler=samplers.Sequential(), readers=TWO) as made:
        for factor in (1, 10, 100):
            batches = iter(made)
            next(batches)
            dataset.factor = 10 * factor
            world.pause(601)
            assert [batch["item"].tolist() for batch in batches] == [[2 * factor, 3 * factor]]


def test_a_long_wait_for_a_batch_is_no_idleness(world):
    with loader(range(40), 4, readers=raydl.Readers(per_shard=1, idle_timeout=5)) as made:

        def check_from_the_timer_s_thread():
            world.now += 6
            for timer in list(idle._timers):
                thread = threading.Thread(target=timer.check)
                thread.start()
                thread.join()

        world.on_wait = check_from_the_timer_s_thread
        assert len(list(made)) == 10 and len(world.processes) == 1


def test_idle_ranks_of_a_stream_leave_no_other_waiting(world, tmp_path):
    files = write_numbers(tmp_path, [40, 40])
    reference = stream(files, lanes=2)
    next(iter(reference))
    with stream(files, 4, {"readers": raydl.Readers(per_shard=1)}, lanes=2) as made:
        first, second = split(made, 2)
        passes = [iter(first), iter(second)]
        seen = numbers(map(next, passes))
        world.pause(601)
        world.kill_coordinators()
        assert not world.readers()
        assert first.state_dict() == reference.state_dict()  # It needs the other rank's lane.
        seen += numbers(itertools.chain.from_iterable(zip(*passes, strict=True)))
        assert sorted(seen) == list(range(80))


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(400))


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: sources.Mix([rows], weights=[1])])
def test_a_stream_that_would_be_replayed_keeps_its_readers_within_an_epoch(world, wrap):
    source = wrap(sources.Iterable(Counting()))
    with loader(source, 4, readers=raydl.Readers(per_shard=1)) as made:
        next(iter(made))
        world.pause(601)
        assert world.readers()
    with loader(source, 4, readers=raydl.Readers(per_shard=1, idle_timeout=600)) as made:
        next(iter(made))
        world.pause(601)
        assert not world.readers()
    with loader(Counting(), 100, readers=raydl.Readers(per_shard=1)) as made:
        list(made)
        world.pause(601)
        assert not world.readers()


def test_a_torch_sampler_is_not_replayed(world):
    with loader(
        range(40), 4, sampler=torch.utils.data.SequentialSampler(range(40)), readers=TWO
    ) as made:
        next(iter(made))
        world.pause(601)
        assert not world.readers() and world.coordinators


@pytest.mark.parametrize(
    ("settings", "stay"),
    [
        ({"cache": "1MB"}, True),
        ({"cache": "1MB", "idle_timeout": 60}, False),
        ({"idle_timeout": math.inf}, True),
    ],
)
def test_readers_with_a_cache_stay_unless_told_otherwise(world, photos, settings, stay):
    readers = raydl.Readers(per_shard=1, **settings)
    with loader(photos, 4, transform=AUGMENT, readers=readers) as made:
        next(iter(made))
        world.pause(10**6)
        assert bool(world.readers()) == stay


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "10m", True])
def test_a_timeout_that_is_no_time_is_refused(seconds):
    with pytest.raises(raydl.RaydlError, match="idle_timeout"):
        raydl.Readers(idle_timeout=seconds)


def test_the_timer_s_own_thread_calls_once_and_ends_with_its_owner():
    class Owner:
        def note(self):
            calls.append(threading.current_thread())

    calls = []
    owner = Owner()
    timer = idle.IdleTimer(0.01, owner.note)
    eventually(lambda: calls)
    timer.check()
    (thread,) = calls
    del owner
    thread.join(30)
    assert not thread.is_alive()


@pytest.fixture
def run(world, monkeypatch, tmp_path):
    """Runs cells in an IPython shell, and returns how many readers are alive."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(idle, "_cell_began_at", -math.inf)
    # With the collector off, all of a test's objects are young. A full collection takes long.
    monkeypatch.setattr(idle, "gc", SimpleNamespace(collect=lambda: gc.collect(0)))
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    shell.showtraceback = lambda *_, **__: None
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)

    def start(**settings):
        batches = iter(loader(range(40), 4, readers=raydl.Readers(per_shard=1, **settings)))
        next(batches)
        return batches

    def run(*cells):
        for cell in cells:
            assert not isinstance(shell.run_cell(cell, store_history=True).error_in_exec, NameError)
        return len(world.readers())

    shell.user_ns["start"] = start
    run.variables = shell.user_ns
    gc.disable()
    yield run
    gc.enable()


@pytest.mark.parametrize(
    "cell",
    [
        "batches = start()",
        "start()",
        "{'shown': [start()]}",
        "def f(batches): 1 / 0\nf(start())",
        "ring = [start()]; ring.append(ring); del ring",
        "ring = [start(idle_timeout=float('inf'))]; ring.append(ring); del ring",
    ],
)
def test_a_cell_that_is_run_again_and_again_leaves_one_loader_s_readers(run, cell):
    assert run(*[cell] * 5) == 1


@pytest.mark.parametrize(
    ("cell", "held"),
    [
        ("_private = start()", "_private"),
        (
            "class Trainer: pass\nt = Trainer(); t.data = {'train': [start()]}; t",
            "t.data['train'][0]",
        ),
        ("step = (lambda batches: lambda: batches)(start())", "step()"),
        ("kept = start(); 1 / 0", "kept"),
    ],
)
def test_what_a_variable_leads_to_keeps_its_readers_until_others_start(run, cell, held):
    assert run(cell, "1") == 1
    assert run("other = start()") == 1
    assert run(f"batch = next({held})") == 2 and run.variables["batch"].step == 1


def test_what_the_running_cell_uses_keeps_its_readers(run, world):
    assert run("train = start(); test = start()") == 2
    assert run("next(train); extra = start()") == 2
    assert len(world.processes) == 3
