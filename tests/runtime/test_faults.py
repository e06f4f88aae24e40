"""Dead actors, stuck code and absent ranks, on a real Ray."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import ray

import raydl
from raydl import samplers, sources
from raydl.runtime import coordinator
from raydl.runtime.crash_search import CrashSearch, Marker
from raydl.runtime.pools import actors
from testbed.kills import EVENTS, actor_pids, kill_and_compare
from tests.helpers.streams import numbers, split, stream, write_numbers
from tests.helpers.support import AUGMENT, eventually, loader, no_actors, rows

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def tidy(cluster):
    eventually(no_actors)
    yield
    eventually(no_actors)
    eventually(lambda: not [t for t in threading.enumerate() if t.name == "raydl-stream"])


def in_order(source, batch_size=4, timeout=300, **options):
    readers = raydl.Readers(per_shard=1, timeout=timeout)
    return loader(
        source, batch_size, **{"sampler": samplers.Sequential(), "readers": readers, **options}
    )


def test_random_kills_change_no_byte(photos, tmp_path):
    lines = sources.Stream(write_numbers(tmp_path, range(20, 36)), shuffle_buffer=64)
    for source, transform in [(photos, AUGMENT), (lines, [])]:
        stalls, epochs = kill_and_compare(source, transform, kills=5, seed=1)
        assert [stall.kind for stall in stalls] == list(EVENTS) and stalls[2].kills == 2 and epochs


def crash_at_six(value):
    if (value["n"] if isinstance(value, dict) else value) == 6:
        os._exit(1)
    return value


def test_a_sample_that_crashes_its_reader_is_found(tmp_path):
    with in_order(sources.Function(crash_at_six, 12), on_error="replace") as made:
        batches = iter(made)
        assert next(batches).step == 0
        # The reader works ahead, so its crash may have taken its reply for step 0 with it.
        earlier = made.metrics()["restarts"]
        with pytest.raises(raydl.SampleError, match="Sample 6 .*ends its reader's process"):
            next(batches)
        assert f" {earlier + 4} restarts" in made.stats()
        assert next(iter(made)).epoch == 1
    loading = {"readers": raydl.Readers(per_shard=1)}
    with stream(write_numbers(tmp_path, [12]), 4, loading, preprocess=crash_at_six) as made:
        with pytest.raises(raydl.SampleError, match="Sample 7 .*000.jsonl"):  # Its line.
            list(made)


def test_losing_every_reader_at_once_is_one_event():
    with loader(range(4000), 4, readers=raydl.Readers(per_shard=12)) as made:
        batches = iter(made)
        seen = [next(batches).indices.tolist() for _ in range(30)]
        eventually(lambda: len(actor_pids("ReaderShell")) == 12)
        for pid in actor_pids("ReaderShell"):
            os.kill(pid, signal.SIGKILL)
        seen += [batch.indices.tolist() for batch in batches]
        assert seen == [indices.tolist() for indices in made.plan()]
        assert made.metrics()["restarts"] == 12


def test_two_readers_of_a_stream_that_die_together_start_no_search(tmp_path, monkeypatch):
    monkeypatch.setattr(actors, "CrashLogActor", None)  # A search would fail on this.
    files = write_numbers(tmp_path, [3000, 3000])
    expected = numbers(stream(files, 4, lanes=2, preprocess=dict))
    with stream(
        files, 4, {"readers": raydl.Readers(per_shard=2)}, lanes=2, preprocess=dict
    ) as made:
        batches = iter(made)
        seen = numbers([next(batches)])
        for pid in actor_pids("ReaderShell"):
            os.kill(pid, signal.SIGKILL)
        assert seen + numbers(batches) == expected and made.metrics()["restarts"] == 2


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


def test_frozen_actors_are_replaced_and_end():
    with in_order(range(8000)) as made:
        batches = iter(made)
        seen = [next(batches)]
        eventually(lambda: actor_pids("Coordinator"))
        seen += itertools.islice(batches, 300)
        frozen = [*actor_pids("Coordinator"), *actor_pids("ReaderShell")]
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        seen += batches  # A wait of a minute would warn, and so fail the test.
        assert np.concatenate([batch.indices for batch in seen]).tolist() == list(range(8000))
        assert len(list(made)) == 2000
        eventually(lambda: not any(map(psutil.pid_exists, frozen)))


def test_a_slow_sampler_is_not_taken_for_a_frozen_coordinator(tmp_path, monkeypatch):
    class Slow:
        def __iter__(self):
            if ray.get_runtime_context().get_actor_id():
                (tmp_path / str(os.getpid())).touch()
                time.sleep(5)
            return iter(range(8))

    monkeypatch.setattr(coordinator, "_FROZEN_AFTER_SECONDS", 1)
    with in_order(range(8), sampler=Slow()) as made:
        assert len(list(made)) == 2 and len(list(tmp_path.iterdir())) == 1


def test_the_coordinator_of_shards_that_are_never_read_ends_with_their_workers(tmp_path):
    @ray.remote(num_cpus=0, max_calls=1)
    def never_read(shards):
        return len(shards)

    # Like Ray Train's manager, this process makes the shards and outlives the job.
    with stream(write_numbers(tmp_path, [9, 9]), lanes=2) as made:
        shards = split(made, 2)
        eventually(lambda: actor_pids("Coordinator"))
        assert ray.get(never_read.remote(shards)) == 2
        eventually(no_actors)


class Peculiar(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def a_user_s_function(index):
    raise Peculiar("no", index)


def test_an_error_carries_the_user_s_traceback():
    with in_order(sources.Function(a_user_s_function, 4)) as made:
        with pytest.raises(raydl.SampleError, match="Sample 0 is bad: Peculiar: no 0") as caught:
            list(made)
    assert "in a_user_s_function" in "".join(traceback.format_exception(caught.value))


class Unloadable(list):
    def __reduce__(self):
        return __import__, ("a_module_that_workers_lack",)


def test_a_reader_that_cannot_start_says_why():
    with in_order(Unloadable([1])) as made, pytest.raises(raydl.RaydlError, match="a_module_that"):
        list(made)


def test_readers_that_cannot_be_scheduled():
    readers = raydl.Readers(per_shard=1, placement="spread", resources={"CPU": 64}, timeout=6)
    with loader(range(8), 4, readers=readers) as made:
        with (
            pytest.warns(raydl.RaydlWarning),
            pytest.raises(TimeoutError, match="scheduled.*64.*local"),
        ):
            list(made.shard(0, 1))


@pytest.fixture
def terminal():
    """A job that a shell starts in the background inherits a SIGINT that is ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.filterwarnings("ignore:Waiting")  # On a busy machine, for a reader to start.
def test_stuck_code_and_ctrl_c_leave_the_loader_usable(tmp_path, terminal):
    def stuck(index):
        while index == 5 and (tmp_path / "stuck").exists():
            time.sleep(0.05)
        return index

    (tmp_path / "stuck").touch()
    with in_order(sources.Function(stuck, 8), timeout=12) as made:
        batches = iter(made)
        next(batches)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        made.load_state_dict(made.state_dict())
        awaited = r"step 1 of rank 0 \(samples 4, 5, 6, 7\) from reader 0, process \d+"
        with (
            pytest.warns(raydl.RaydlWarning, match=awaited),
            pytest.raises(TimeoutError, match=awaited),
        ):
            list(made)
        (tmp_path / "stuck").unlink()
        assert [batch["item"].tolist() for batch in made] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_an_absent_rank_blocks_no_other_but_a_stream_names_it(tmp_path):
    with loader(range(2000), 4) as made:
        assert len(list(made.streaming_split(2)[1])) == 500
    loading = {"readers": raydl.Readers(per_shard=0, timeout=8)}
    with stream(write_numbers(tmp_path, [8, 8]), 4, loading, lanes=2) as made:
        first, seen = split(made, 2)[0], []
        with (
            pytest.warns(raydl.RaydlWarning),
            pytest.raises(TimeoutError, match="hear from rank 1 whether"),
        ):
            seen.extend(numbers([batch]) for batch in first)
        assert len(seen) == 4


def test_a_stream_s_state_outlives_its_coordinator_while_other_ranks_are_idle(tmp_path):
    with stream(write_numbers(tmp_path, [9, 9]), lanes=2) as made:
        first, second = split(made, 2)
        next(iter(first)), next(iter(second))
        state = first.state_dict()
        os.kill(*actor_pids("Coordinator"), signal.SIGKILL)
        assert first.state_dict() == state
        successor = actor_pids("Coordinator")
        time.sleep(3)  # Both ranks and their heartbeats notice the death, but only one acts on it.
        assert second.state_dict() == state and actor_pids("Coordinator") == successor


def test_a_coordinator_is_replaced_although_the_process_that_started_it_is_idle():
    @ray.remote(num_cpus=0, max_calls=1)
    def finish_after_a_kill(shard, victim):
        batches = iter(shard)
        next(batches)
        os.kill(victim, signal.SIGKILL)
        return 1 + len(list(batches))

    with loader(range(4000), 4) as made:
        first, second = made.streaming_split(2)
        next(iter(first))
        eventually(lambda: actor_pids("Coordinator"))
        assert ray.get(finish_after_a_kill.remote(second, *actor_pids("Coordinator"))) == 1000
        assert len(list(first)) == 1000


def test_a_paused_consumer_holds_only_its_prefetch(tmp_path):
    def logged(index):
        (tmp_path / str(index)).touch()
        return np.zeros(3 << 20, np.uint8)

    with in_order(sources.Function(logged, 400)) as made:
        batches = iter(made)
        for _ in range(5):
            next(batches)
        eventually(lambda: len(list(tmp_path.iterdir())) >= 4 * (5 + 2))
        time.sleep(1)
        assert len(list(tmp_path.iterdir())) == 4 * (5 + 2)


def test_closing_leaves_no_thread(photos):
    before = set(threading.enumerate())
    with loader(
        photos,
        16,
        transform=AUGMENT,
        sampler=samplers.Blocks(),
        readers=raydl.Readers(per_shard=0, threads=2),
    ) as made:
        list(made)
        assert set(threading.enumerate()) - before
    eventually(lambda: not set(threading.enumerate()) - before)


def test_another_job_keeps_to_itself_and_leaves_nothing_when_killed():
    code = """
import sys, time, ray, raydl
ray.init(address=sys.argv[1])
loader = raydl.Loader(range(40), global_batch_size=4, seed=1, readers=raydl.Readers(per_shard=1))
print(next(iter(loader)).indices.tolist(), flush=True)
time.sleep(120)
"""
    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen(
        [sys.executable, "-c", code, address], stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            with in_order(range(40), sampler=None) as made:
                assert list(map(rows, made)) == list(map(rows, loader(range(40), 4)))
                assert job.stdout.readline().strip() == str(
                    loader(range(40), 4, seed=1).plan()[0].tolist()
                )
                eventually(lambda: len(actor_pids("Coordinator")) == 2)
        finally:
            job.kill()
