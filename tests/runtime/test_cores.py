"""A rank's cores and memory under each launcher, and the device that follows from them."""

import math
import os
from dataclasses import replace

import pytest
import torch
from torch.distributed import HashStore

import raydl
from raydl.core import process_group
from raydl.errors import GpuError
from raydl.readers import reader_count, thread_count
from raydl.runtime import cgroups, cores, devices
from raydl.runtime.cores import Limits
from raydl.runtime.gpu import Gpu
from raydl.runtime.pools import opening
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.support import AUGMENT, loader

SRUN = {"SLURM_STEP_NUM_TASKS": 32, "SLURM_STEP_TASKS_PER_NODE": "8(x4)", "SLURM_CPUS_ON_NODE": 96}
SRUN_ONE = {**SRUN, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}
UNEVEN = {**SRUN, "SLURM_STEP_TASKS_PER_NODE": "10(x2),4,8", "SLURM_NODEID": 2}
OPEN_MPI = {"OMPI_COMM_WORLD_LOCAL_SIZE": 8, "OMPI_COMM_WORLD_SIZE": 32}
TORCHRUN = {"LOCAL_WORLD_SIZE": 8}
LAUNCHES = {
    "srun binds each task": (SRUN, Limits(12, 12, 96), 32, 12),
    "srun binds none": (SRUN, Limits(96, 96, 96), 32, 12),
    "srun on a part of a node": ({**SRUN, "SLURM_CPUS_ON_NODE": 32}, Limits(32, 96, 96), 32, 4),
    "srun with uneven nodes": (UNEVEN, Limits(96, 96, 96), 32, 24),
    "srun starts torchrun": ({**SRUN_ONE, **TORCHRUN}, Limits(48, 48, 96), 32, 6),
    "srun starts a script that spawns": (SRUN_ONE, Limits(96, 96, 96), 32, 3),
    "torchrun": (TORCHRUN, Limits(96, 96, 96), 32, 12),
    "torchrun binds to NUMA nodes": (TORCHRUN, Limits(48, 96, 96), 32, 12),
    "torchrun under taskset": (TORCHRUN, Limits(16, 16, 96), 8, 2),
    "torchrun under a quota": (TORCHRUN, Limits(96, 96, 96, 16), 8, 2),
    "mpirun binds each rank": (OPEN_MPI, Limits(12, 12, 96), 32, 12),
    "MPICH": ({"MPI_LOCALNRANKS": 4, "PMI_SIZE": 32}, Limits(96, 96, 96), 32, 24),
    "one process under a quota": ({}, Limits(96, 96, 96, 8), 1, 8),
    "half a CPU": ({}, Limits(96, 96, 96, 0.5), 1, 1),
    "no launcher": ({"LOCAL_WORLD_SIZE": ""}, Limits(16, 96, 96), 4, 4),
}


def launch(monkeypatch, environment, limits):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
    monkeypatch.setattr(cores, "limits_here", lambda: limits)


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr("raydl.runtime.spec.ray_session", lambda: None)
    monkeypatch.setattr(devices, "ray_session", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_shard_takes_its_share_of_the_cores(monkeypatch, name):
    environment, limits, world_size, expected = LAUNCHES[name]
    launch(monkeypatch, environment, limits)
    shard = loader(range(64), 32).shard(0, world_size)
    next(iter(shard))
    assert shard.metrics()["threads"] == expected


def test_lightning_says_how_many_ranks_share_a_node(monkeypatch):
    lightning = pytest.importorskip("lightning")
    # An earlier test's IPython shell would make Lightning refuse "ddp".
    connector = "lightning.pytorch.trainer.connectors.accelerator_connector"
    monkeypatch.setattr(f"{connector}._IS_INTERACTIVE", False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=8, num_nodes=4, strategy="ddp", logger=False
    )
    trainer.strategy.connect(lightning.LightningModule())
    launch(monkeypatch, {"LOCAL_RANK": 0, "WORLD_SIZE": 32}, Limits(96, 96, 96))
    made = loader(range(64), 32)
    mode = lightning.pytorch.trainer.states.RunningStage.TRAINING
    batches = trainer._data_connector._prepare_dataloader(made, shuffle=False, mode=mode)
    next(iter(batches))
    (consumer,) = made._consumers
    assert (consumer.spec.rank.world_size, consumer.metrics()["threads"]) == (32, 12)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_the_tightest_limit_above_a_cgroup_v2_holds(tmp_path):
    assert cgroups.cpu_quota(tmp_path) == cgroups.free_memory(tmp_path) == math.inf
    mount = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
    proc = {"self/cgroup": "0::/pod/box", "self/mountinfo": mount, "meminfo": "MemAvailable: 9 kB"}
    write(tmp_path / "proc", proc)
    pod = tmp_path / "sys/fs/cgroup/pod"
    write(pod / "box", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": 10})
    assert (cgroups.cpu_quota(tmp_path), cgroups.free_memory(tmp_path)) == (math.inf, 9216)
    write(pod, {"cpu.max": "800000 100000", "memory.max": 1000, "memory.current": 900})
    write(pod, {"memory.stat": "anon 600\nactive_file 100\ninactive_file 200"})
    assert (cgroups.cpu_quota(tmp_path), cgroups.free_memory(tmp_path)) == (8, 400)


def test_a_container_sees_its_own_cgroup_v1_at_the_mount_point(tmp_path):
    groups = "5:cpuset:/\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab"
    mounts = [
        f"40 39 0:33 /docker/ab /sys/fs/cgroup/{name} ro master:9 - cgroup cgroup rw,{name}"
        for name in ("cpu,cpuacct", "memory")
    ]
    write(tmp_path / "proc/self", {"cgroup": groups, "mountinfo": "\n".join(mounts)})
    cpu = tmp_path / "sys/fs/cgroup/cpu,cpuacct"
    write(cpu, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000})
    assert cgroups.cpu_quota(tmp_path) == math.inf
    write(cpu, {"cpu.cfs_quota_us": 250000})
    memory = tmp_path / "sys/fs/cgroup/memory"
    write(memory, {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 900})
    write(memory, {"memory.stat": "inactive_file 1\ntotal_inactive_file 50"})
    assert (cgroups.cpu_quota(tmp_path), cgroups.free_memory(tmp_path)) == (2.5, 150)


@pytest.mark.parametrize(("gigabytes", "expected"), [(64, (6, 2)), (3, (3, 4)), (0, (1, 12))])
def test_with_little_memory_threads_take_the_place_of_readers(gigabytes, expected):
    count = reader_count(raydl.Readers(), 12, False, gigabytes << 30)
    assert (count, thread_count(raydl.Readers(), 12, count)) == expected
    assert reader_count(raydl.Readers(per_shard=5), 12, False, gigabytes << 30) == 5


def choice_of(photos, rank, world_size):
    spec = loader(photos, 32, transform=AUGMENT).shard(rank, world_size)._consumer.spec
    return devices.choose(spec, "cuda:0")


@pytest.mark.parametrize("name", LAUNCHES)
def test_auto_goes_by_the_same_count(photos, monkeypatch, eight_gpus, name):
    environment, limits, world_size, expected = LAUNCHES[name]
    launch(monkeypatch, environment, limits)
    assert choice_of(photos, 0, world_size).gpu == (Gpu("cuda:0") if expected <= 4 else None)


@pytest.fixture
def one_group(monkeypatch):
    store = HashStore()
    monkeypatch.setattr(process_group, "store_for", lambda _: store)


@pytest.mark.parametrize(("counts", "gpu"), [((4, 12), Gpu("cuda:0")), ((12, 4), None)])
def test_unequal_nodes_make_one_choice(photos, monkeypatch, eight_gpus, one_group, counts, gpu):
    for rank, count in enumerate(counts):
        launch(monkeypatch, {"LOCAL_WORLD_SIZE": 1}, Limits(count, count, count))
        assert choice_of(photos, rank, 2).gpu == gpu


class BrokenGpu(StandInGpu):
    def backend(self, threads):
        raise GpuError("It is broken.")


def open_on(photos, rank, gpu):
    spec = loader(photos, 8, transform=AUGMENT).shard(rank, 2)._consumer.spec
    pool = opening.open_pool(replace(spec, gpu=gpu))
    pool.close()
    return pool


def test_all_ranks_follow_one_whose_gpu_has_failed(photos, one_group):
    assert open_on(photos, 0, BrokenGpu()).config.gpu is None
    follower = open_on(photos, 1, StandInGpu())
    assert follower.config.gpu is None and "rank 0. It is broken" in follower.fallback


def test_no_rank_falls_back_alone(photos, one_group):
    assert open_on(photos, 0, StandInGpu()).config.gpu
    with pytest.raises(GpuError, match='Rank 0 .*device="cpu".*It is broken'):
        open_on(photos, 1, BrokenGpu())
