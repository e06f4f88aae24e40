"""Faults as Ray reports them. What raydl then does is tested on fakes, in test_recovery.py."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import ray

import raydl
from raydl import samplers, sources
from raydl.runtime import coordinator
from raydl.runtime.pools import processes
from testbed.kills import EVENTS, actor_pids, kill_and_compare
from tests.helpers.streams import split, stream, write_numbers
from tests.helpers.support import eventually, loader, no_actors, rows

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def tidy(cluster):
    eventually(no_actors)
    yield
    eventually(no_actors)
    eventually(lambda: not [t for t in threading.enumerate() if t.name == "raydl-stream"])


def in_order(source, batch_size=4, **options):
    readers = raydl.Readers(per_shard=1)
    return loader(
        source, batch_size, **{"sampler": samplers.Sequential(), "readers": readers, **options}
    )


def test_random_kills_change_no_byte(tmp_path):
    lines = sources.Stream(write_numbers(tmp_path, range(20, 36)), shuffle_buffer=64)
    stalls, epochs = kill_and_compare(lines, [], kills=5, seed=1)
    assert [stall.kind for stall in stalls] == list(EVENTS) and stalls[2].kills == 2 and epochs


def test_a_crashed_actor_s_last_report_names_the_sample():
    source = sources.Function(lambda index: os._exit(1) if index == 2 else index, 4)
    with in_order(source, on_error="replace") as made:
        with pytest.raises(raydl.SampleError, match="Sample 2 .*ends its reader's process"):
            list(made.shard(0, 1))


def test_frozen_actors_are_replaced_and_end(monkeypatch):
    monkeypatch.setattr(coordinator, "_FROZEN_AFTER_SECONDS", 2)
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


class Unloadable(list):
    def __reduce__(self):
        return __import__, ("a_module_that_workers_lack",)


def test_a_reader_that_cannot_start_says_why():
    with in_order(Unloadable([1])) as made, pytest.raises(raydl.RaydlError, match="a_module_that"):
        list(made)


def test_readers_that_cannot_be_scheduled():
    readers = raydl.Readers(per_shard=1, placement="spread", resources={"CPU": 64}, timeout=1)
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


def test_ctrl_c_and_the_timeout_end_a_wait_for_an_actor(tmp_path, terminal):
    def stuck(index):
        while index == 5 and (tmp_path / "stuck").exists():
            time.sleep(0.05)
        return index

    (tmp_path / "stuck").touch()
    with in_order(sources.Function(stuck, 8)) as made:
        shard = made.shard(0, 1)
        batches = iter(shard)
        next(batches)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        shard.load_state_dict(shard.state_dict())
        settings = shard._consumer.spec.readers
        object.__setattr__(settings, "timeout", 0.4)  # Only now, since a start may take longer.
        awaited = f"from reader 0, process {actor_pids('ReaderShell')[0]}"
        with pytest.warns(raydl.RaydlWarning), pytest.raises(TimeoutError, match=awaited):
            list(shard)


def test_idle_actors_end_and_start_again():
    readers = raydl.Readers(per_shard=1, idle_timeout=1)
    with in_order(range(4000), readers=readers) as made:
        batches = iter(made)
        seen = list(itertools.islice(batches, 500))
        eventually(no_actors)
        seen += batches
        assert np.concatenate([batch.indices for batch in seen]).tolist() == list(range(4000))
        assert made.metrics()["restarts"] == 0


def test_a_stream_s_state_outlives_its_coordinator_while_other_ranks_are_idle(tmp_path):
    with stream(write_numbers(tmp_path, [9, 9]), lanes=2, repeat=True) as made:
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


class CannotArrive:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __reduce__(self):
        return int, ("no number",)


def test_a_spare_becomes_the_next_reader_and_ends_with_the_last_loader(monkeypatch):
    def spare_pids():
        return [
            actor["Pid"]
            for actor in ray._private.state.actors().values()
            if (actor["State"], actor["ActorClassName"]) == ("ALIVE", "SpareReader")
        ]

    def waiting_spare():
        def has_come():
            list(first)
            return set(spare_pids()) - set(actor_pids("ReaderShell"))

        eventually(has_come)
        (pid,) = has_come()
        return pid

    def served_by(made):
        return {pid for batch in made for pid in batch["item"].tolist()}

    monkeypatch.setattr(processes, "SECONDS_TO_A_SPARE", 0)
    pids = sources.Function(lambda _: os.getpid(), 40)
    with in_order(pids) as first:
        pid = waiting_spare()
        with in_order(pids) as second:
            assert served_by(second) == {pid}

        eventually(lambda: pid not in spare_pids())
        pid = waiting_spare()
        os.kill(*served_by(first), signal.SIGKILL)
        eventually(lambda: served_by(first) == {pid})

        waiting_spare()
        with in_order(CannotArrive()) as broken:
            with pytest.raises(raydl.RaydlError, match="(?s)could not start.*no number"):
                list(broken)
        waiting_spare()
    eventually(lambda: not spare_pids())
