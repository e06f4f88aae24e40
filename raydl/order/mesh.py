"""Reads from a torch `DeviceMesh` which slice of the global batch this process gets.

Ranks that differ along a data-parallel dimension get different slices. With the dimensions
("tp", "dp") and the ranks [[0, 1, 2], [3, 4, 5]], rank 4 has slice 1 of 3, like rank 1.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydl.core import process_group
from raydl.errors import ArgumentError, ArgumentTypeError

# Names that leave no doubt. "ep" and "sp" are in neither: libraries use them both ways.
_DATA_NAMES = frozenset(
    "batch data data_parallel ddp dp dp_replicate dp_shard dp_shard_in_ep dp_shard_mod_ep fsdp "  # noqa: SIM905
    "hsdp replicate shard".split()
)
_MODEL_NAMES = frozenset(
    "context context_parallel cp etp model model_parallel mp pipe pipeline pipeline_parallel pp "  # noqa: SIM905
    "tensor tensor_parallel tp".split()
)

Dimension = str | int


class Layout(NamedTuple):
    """The place of this process among a job's processes."""

    rank: int = 0
    world_size: int = 1
    replicas: int = 1  # Ranks that hold parts of one model, and so need the same rows.
    mesh_group: tuple[int, ...] = ()  # A rank for each slice. Without it, replicas are neighbours.

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.replicas

    @property
    def data_parallel_rank(self) -> int:
        if self.mesh_group:
            return self.mesh_group.index(self.rank)
        return self.rank // self.replicas


def layout_in(mesh: Any, data_dims: Dimension | Sequence[Dimension] | None) -> Layout:
    """The job is the mesh that this one was cut from, and its ranks are numbered from 0."""
    if not hasattr(mesh, "mesh_dim_names"):
        raise ArgumentTypeError(f"mesh must be a torch DeviceMesh, not {mesh!r}.")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ArgumentError("This rank is not in the mesh. Build the loader only where it is.")
    root = _root_of(mesh)
    axes = _axes_by_name(mesh, root) if data_dims is None else _stated_axes(mesh, data_dims)

    ranks = _ranks_of(mesh)
    line = tuple(slice(None) if axis in axes else at for axis, at in enumerate(coordinate))
    members = np.sort(_ranks_of(root), axis=None)
    group = np.searchsorted(members, np.ravel(ranks[line]))
    rank = int(np.searchsorted(members, ranks[tuple(coordinate)]))
    return Layout(rank, len(members), len(members) // len(group), tuple(group.tolist()))


def _axes_by_name(mesh: Any, root: Any) -> list[int]:
    sizes = _sizes_of(mesh)
    for name, size in sizes.items():
        if size > 1 and not _is_among(name, _DATA_NAMES | _MODEL_NAMES):
            likely = [each for each in sizes if each == name or _is_among(each, _DATA_NAMES)]
            raise ArgumentError(
                f"Nothing says whether ranks along the mesh's dimension {name!r} need different "
                f"rows or the same. List those with different rows, as in data_dims={likely}, or "
                f"data_dims={[each for each in likely if each != name]}."
            )
    axes = [axis for axis, name in enumerate(sizes) if _is_among(name, _DATA_NAMES)]

    slices = math.prod(mesh.shape[axis] for axis in axes)
    in_root = [size for name, size in _sizes_of(root).items() if _is_among(name, _DATA_NAMES)]
    own = process_group.member()
    is_part_of_a_model = not axes and own and math.prod(mesh.shape) < own.world_size
    if slices < math.prod(in_root) or is_part_of_a_model:
        raise ArgumentError(
            f"The mesh {list(sizes)} lacks a data-parallel dimension of the job, so ranks along "
            "that would train on the same rows. Pass the whole mesh, or state data_dims."
        )
    return axes


def _stated_axes(mesh: Any, data_dims: Dimension | Sequence[Dimension]) -> list[int]:
    names = list(_sizes_of(mesh))
    axes = []
    for dimension in data_dims if isinstance(data_dims, list | tuple) else [data_dims]:
        if type(dimension) is int and 0 <= dimension < len(names):
            axes.append(dimension)
        elif isinstance(dimension, str) and dimension in names:
            axes.append(names.index(dimension))
        else:
            raise ArgumentError(f"data_dims has {dimension!r}, but the mesh has only {names}.")
    return axes


def _sizes_of(mesh: Any) -> dict[Dimension, int]:
    """Returns each dimension's size by its name, or by its number if it has none."""
    return dict(zip(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, strict=True))


def _is_among(name: Dimension, names: frozenset[str]) -> bool:
    return str(name).lower() in names


def _ranks_of(mesh: Any) -> np.ndarray:
    return np.array(mesh.mesh.tolist())


def _root_of(mesh: Any) -> Any:
    """Torch has no public way to it."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()  # noqa: SLF001
    older_way = getattr(sys.modules.get("torch.distributed.device_mesh"), "_mesh_resources", None)
    return older_way.get_root_mesh(mesh) if hasattr(older_way, "get_root_mesh") else mesh  # type: ignore[union-attr]
