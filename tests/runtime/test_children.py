"""Where no Ray runs, a shard's readers are children of the training process."""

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
from ray import cloudpickle

import raydl
import tests
from raydl import samplers, sources
from raydl.runtime import devices
from raydl.runtime.transport import memory_file, messages
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.support import AUGMENT, eventually, loader, rows, run_script


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    """Other tests may have left a Ray running in this process."""
    monkeypatch.setattr("raydl.runtime.spec.ray_session", lambda: None)
    cloudpickle.register_pickle_by_value(tests)  # Or each reader would import pytest and torch.
    yield
    eventually(lambda: not readers_of(os.getpid()))
    eventually(lambda: not [t for t in threading.enumerate() if t.name == "raydl-child"])


def readers_of(pid):
    def is_reader(child):
        try:
            return "# raydl reader" in "".join(child.cmdline())
        except psutil.Error:
            return False

    return list(filter(is_reader, psutil.Process(pid).children()))


def in_order(source, per_shard=1, timeout=300, **options):
    readers = raydl.Readers(per_shard=per_shard, timeout=timeout)
    return loader(source, 4, sampler=samplers.Sequential(), readers=readers, **options)


def test_the_batches_are_those_of_this_process_whatever_befalls_the_readers(photos):
    def batches(shard):
        return (rows(batch) for _ in range(40) for batch in shard)

    options = {"transform": AUGMENT, "last_batch": "drop"}
    expected = list(batches(loader(photos, 8, **options).shard(1, 2)))
    with loader(photos, 8, readers=raydl.Readers(per_shard=2), **options) as made:
        shard = made.shard(1, 2)
        ours = batches(shard)
        seen = list(itertools.islice(ours, 2))
        killed, frozen = readers_of(os.getpid())
        killed.kill()
        frozen.suspend()
        assert seen + list(ours) == expected
        assert (shard.metrics()["readers"], shard.metrics()["restarts"]) == (2, 2)


def test_readers_work_ahead_through_shared_memory_and_outlive_the_thread_that_began(tmp_path):
    def logged(index):
        (tmp_path / str(index)).touch()
        return np.full(3 << 20, index, np.uint8)

    with in_order(sources.Function(logged, 40)) as made:
        shard = made.shard(0, 1)
        batches = iter(shard)
        first = threading.Thread(target=next, args=[batches])
        first.start()
        first.join()
        eventually(lambda: len(list(tmp_path.iterdir())) == 4 * 3)
        assert next(batches)["item"][:, -1].tolist() == [4, 5, 6, 7]
        assert "raydl-batch" in "".join(each.path for each in psutil.Process().memory_maps())
        assert [batch["item"][0, 0] for batch in batches] == list(range(8, 40, 4))
        assert shard.metrics()["restarts"] == 0


def test_gpu_readers_are_children_too(photos, monkeypatch):
    monkeypatch.setattr(devices, "choose", lambda *_: devices.Choice(StandInGpu(), "of a test"))
    expected = list(map(rows, in_order(photos, 0, transform=AUGMENT).shard(0, 1)))
    with in_order(photos, transform=AUGMENT) as made:
        shard = made.shard(0, 1)
        assert list(map(rows, shard)) == expected
        assert (shard.metrics()["transport"], shard.metrics()["readers"]) == ("CUDA IPC", 1)


def test_what_cannot_travel_is_named():
    class Dataset:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index

    dataset = Dataset()
    dataset.rows = (row for row in range(4))
    with pytest.raises(raydl.RaydlError, match="rows"), in_order(dataset) as made:
        list(made.shard(0, 1))


def test_a_sample_that_raises_or_crashes_is_named():
    def a_user_s_function(index):
        if index == 1:
            raise KeyError("no")
        return os._exit(1) if index == 6 else index

    with in_order(sources.Function(a_user_s_function, 4)) as made:
        with pytest.raises(raydl.SampleError, match="Sample 1 is bad: KeyError") as caught:
            list(made.shard(0, 1))
    assert "in a_user_s_function" in "".join(traceback.format_exception(caught.value))
    with in_order(sources.Function(a_user_s_function, 12), on_error="replace") as made:
        with pytest.raises(raydl.SampleError, match="Sample 6 .*ends its reader's process"):
            list(made.shard(0, 1))


def test_a_reader_that_cannot_start_says_why(monkeypatch):
    class Unloadable(list):
        def __reduce__(self):
            return __import__, ("a_module_that_readers_lack",)

    with in_order(Unloadable([1])) as made:
        with pytest.raises(raydl.RaydlError, match="(?s)could not start.*a_module_that"):
            list(made.shard(0, 1))
    for python, problem in [("/no/python", "No such file"), ("/bin/false", "exit code 1")]:
        monkeypatch.setattr(sys, "executable", python)
        with in_order(range(4)) as made:
            with pytest.raises(raydl.RaydlError, match=f"could not start.*{problem}"):
                list(made.shard(0, 1))


def test_a_stuck_reader_is_named_and_replaced(tmp_path):
    def stuck(index):
        while index == 5 and (tmp_path / "stuck").exists():
            time.sleep(0.05)
        return index

    (tmp_path / "stuck").touch()
    with in_order(sources.Function(stuck, 8)) as made:
        shard = made.shard(0, 1)
        batches = iter(shard)
        next(batches)
        settings = shard._consumer.spec.readers
        object.__setattr__(settings, "timeout", 0.4)  # Only now, since a start may take longer.
        awaited = rf"step 1 .* from reader 0, process {readers_of(os.getpid())[0].pid}"
        with pytest.warns(raydl.RaydlWarning), pytest.raises(TimeoutError, match=awaited):
            next(batches)
        object.__setattr__(settings, "timeout", 300)
        (tmp_path / "stuck").unlink()
        assert [batch["item"].tolist() for batch in shard] == [[0, 1, 2, 3], [4, 5, 6, 7]]


UNGUARDED = """
import ctypes, multiprocessing, os, sys, time
import raydl
from beside_the_script import FACTOR

def sample(index):
    if index == 8:
        print("stuck")
        ctypes.PyDLL(None).sleep(600)  # With the GIL, so no thread of the reader could end it.
    return index * FACTOR

def train():
    readers = raydl.Readers(per_shard=1, placement="spread")
    source, sampler = raydl.sources.Function(sample, 12), raydl.samplers.Sequential()
    loader = raydl.Loader(source, global_batch_size=8, sampler=sampler, readers=readers)
    batches = iter(loader.shard(0, 1).iter_batches())
    print(os.getpid(), next(batches)["item"].sum(), flush=True)
    time.sleep(600)

if sys.argv[1] == "plain":
    train()
elif __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
"""


@pytest.mark.parametrize("launch", ["plain", "spawn"])
def test_a_script_runs_once_and_its_readers_end_when_it_is_killed(tmp_path, launch):
    (tmp_path / "train.py").write_text(UNGUARDED)
    (tmp_path / "beside_the_script.py").write_text("FACTOR = 10")
    command = [sys.executable, tmp_path / "train.py", launch]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            said = job.stdout.readline() + job.stdout.readline()
            trainer, total = map(int, said.replace("stuck", "").split())
            (reader,) = readers_of(trainer)
            assert total == 280 and not reader.children()
            os.kill(trainer, signal.SIGKILL)
            assert job.communicate(timeout=30)[0] == ""  # The reader has held this pipe open too.
        finally:
            job.kill()


INTERRUPTED = """
import os, signal, threading, time
import raydl

signal.signal(signal.SIGINT, signal.default_int_handler)
source = raydl.sources.Function(lambda index: time.sleep(0.1) or index, 8)
options = {"sampler": raydl.samplers.Sequential(), "readers": raydl.Readers(per_shard=1)}
shard = raydl.Loader(source, global_batch_size=2, **options).shard(0, 1)
items = lambda: [int(n) for batch in shard.iter_batches() for n in batch["item"]]
assert items() == list(range(8))
threading.Timer(0.05, os.killpg, [0, signal.SIGINT]).start()  # As a terminal does.
try:
    while True:
        items()
except KeyboardInterrupt:
    pass
if not os.fork():
    os._exit(items() != list(range(8)))
print(os.wait()[1], items() == list(range(8)), shard.metrics()["restarts"])
"""


def test_neither_ctrl_c_nor_a_fork_of_the_trainer_harms_its_readers():
    assert run_script(INTERRUPTED, start_new_session=True).split() == ["0", "True", "0"]


def test_readers_share_the_arrays_of_a_source():
    value = {"large": np.arange(100_000), "odd": np.ones(5001, np.uint8), "small": np.arange(3)}
    file = memory_file.MemoryFile("test", messages.pack(value))
    loaded = messages.unpack(messages.map_file(file.descriptor))
    np.testing.assert_equal(loaded, value)
    assert loaded["large"].ctypes.data % 64 == loaded["odd"].ctypes.data % 64 == 0
    os.pwrite(file.descriptor, bytes(os.fstat(file.descriptor).st_size), 0)
    assert not loaded["large"].any()


def test_large_messages_and_many_never_block_the_trainer_or_hold_up_a_reader(tmp_path):
    class Wordy:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            if index % 20_000 == 19_999:
                (tmp_path / str(index)).touch()
            return f"{index:100}"

    options = {"sampler": samplers.Sequential(), "readers": raydl.Readers(per_shard=1, prefetch=3)}
    with loader(Wordy(), 20_000, **options) as made:  # No request or reply fits in a socket.
        batches = iter(made.shard(0, 1))
        next(batches)
        eventually(lambda: len(list(tmp_path.iterdir())) >= 4)
        assert [int(batch["item"][-1]) for batch in batches] == [39_999, 59_999, 79_999, 99_999]
    options["readers"] = raydl.Readers(per_shard=1, prefetch=1000)
    with loader(range(3000), 1, **options) as made:  # Nor do so many.
        assert [batch["item"][0] for batch in made.shard(0, 1).iter_batches()] == [*range(3000)]


def test_a_reader_ignores_the_modules_of_a_folder_that_the_trainer_has_entered(
    tmp_path, monkeypatch
):
    (tmp_path / "json.py").write_text("raise SystemExit('a module of the user')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    with in_order(range(4)) as made:
        assert len(list(made.shard(0, 1))) == 1
