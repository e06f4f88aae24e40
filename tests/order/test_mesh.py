"""`Loader(mesh=)`, with real device meshes over torch's fake back end."""

import itertools
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import raydl
from raydl.integrations.trainers import ranks
from raydl.integrations.trainers.wrapping import consumer_of
from raydl.order.mesh import Layout
from tests.helpers.support import loader


@contextmanager
def as_rank(rank, world_size):
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def numbers(**options):
    return loader(range(24), 12, sampler=raydl.samplers.Sequential(), **options)


def first(batches):
    return next(iter(batches))["item"].tolist()


def rows_of(number, count):
    return list(range(12))[number * 12 // count : (number + 1) * 12 // count]


@pytest.mark.parametrize("names", [*itertools.permutations(["dp", "tp", "cp", "pp"])], ids="-".join)
def test_any_order_of_dimensions(names):
    for rank in (5, 14, 23):
        with as_rank(rank, 24):
            mesh = mesh_of(**{name: 3 if name == "dp" else 2 for name in names})
            expected = rows_of(mesh.get_local_rank("dp"), 3)
            assert first(numbers(mesh=mesh)) == expected
            assert first(numbers(mesh=mesh["dp"]).shard()) == expected


def test_two_data_dimensions_and_ranks_in_any_place():
    grid = torch.randperm(12, generator=torch.Generator().manual_seed(0)).reshape(2, 2, 3)
    reporting = []
    for rank in range(12):
        with as_rank(rank, 12):
            mesh = DeviceMesh("cpu", grid, mesh_dim_names=("dp_replicate", "tp", "dp_shard"))
            ((outer, _, inner),) = (grid == rank).nonzero().tolist()
            number = 3 * outer + inner
            shard = ranks.for_rank(numbers(mesh=mesh), Layout(rank, 12))
            assert first(shard) == rows_of(number, 6)
            if ranks.is_first_replica(consumer_of(shard), Layout(rank, 12)):
                reporting.append(number)
    assert sorted(reporting) == list(range(6))


def test_a_dimension_of_unknown_meaning_must_be_stated():
    with as_rank(3, 4):
        mesh = mesh_of(dp=2, ep=2, whatever=1)
        with pytest.raises(ValueError, match=r"data_dims=\['dp', 'ep'\], or .*\['dp'\]"):
            numbers(mesh=mesh)
        assert first(numbers(mesh=mesh, data_dims=["dp", "ep"])) == rows_of(3, 4)
        assert first(numbers(mesh=mesh, data_dims="dp")) == rows_of(1, 2)
        assert first(numbers(mesh=mesh_of(tp=4))) == rows_of(0, 1)
        unnamed = init_device_mesh("cpu", (2, 2))
        with pytest.raises(ValueError, match="dimension 0"):
            numbers(mesh=unnamed)
        assert first(numbers(mesh=unnamed, data_dims=0)) == rows_of(1, 2)


def test_what_would_give_wrong_rows_is_refused():
    with as_rank(5, 8):
        mesh = mesh_of(tp=2, dp_replicate=2, dp_shard=2)
        made = numbers(mesh=mesh)
        assert first(made.shard(5, 8)) == first(made.shard(1, 4)) == rows_of(1, 4)
        assert first(numbers(mesh=mesh["dp_replicate", "dp_shard"])) == rows_of(1, 4)
        assert first(numbers(replicas=2).shard()) == rows_of(2, 4)
        for message, refused in [
            ("lacks a data-parallel", lambda: numbers(mesh=mesh["dp_shard"])),
            ("lacks a data-parallel", lambda: numbers(mesh=mesh["tp"])),
            ("has only", lambda: numbers(mesh=mesh, data_dims="dp")),
            ("Leave out replicas", lambda: numbers(mesh=mesh, replicas=2)),
            ("Pass mesh=", lambda: numbers(data_dims="dp")),
            ("rank 1 of 4, not 2 of 4", lambda: made.shard(2, 4)),
            ("both", lambda: made.shard(1)),
            ("cannot be split", lambda: made.streaming_split(8)),
            ("trainer's it is 2 of 4", lambda: ranks.for_rank(made, Layout(5, 8, replicas=2))),
        ]:
            with pytest.raises(ValueError, match=message):
                refused()
    with pytest.raises(ValueError, match="nobody to ask"):
        numbers().shard()
    with pytest.raises(TypeError, match="DeviceMesh"):
        numbers(mesh=(2, 4))
