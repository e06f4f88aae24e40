"""Other ways to read Parquet files as shuffled batches of tensors.

Ray Data's passes repeat the files enough for one round and little more, since each is finished.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from ray.data.expressions import Expr

from benchmarks.harness import CORES
from benchmarks.ray_data import to_the_end

BATCH_SIZE, BUFFER = 4096, 250_000
Batch = dict[str, torch.Tensor]
Columns = Mapping[str, np.ndarray]


def sliced(
    files: list[Path], tasks_a_core: int, keep: Expr | None = None, kept: float = 1
) -> Iterator[Batch]:
    """Batches are views of whole blocks, so each block's last one is short.

    `keep` is a filter that leaves the share `kept` of the rows.
    """
    share = {"num_cpus": 1 / tasks_a_core}
    dataset = _read(files * 3 * CORES, BUFFER / kept, **share)
    dataset = dataset if keep is None else dataset.filter(expr=keep, **share)
    for block in to_the_end(dataset.shuffle_batches(**share).iter_batches(batch_size=None)):
        yield from _slices(block)


def rebatched(files: list[Path]) -> Iterator[Batch]:
    dataset = _read(files * 3, BUFFER).shuffle_batches()
    yield from to_the_end(dataset.iter_torch_batches(batch_size=BATCH_SIZE))


def shuffled_locally(files: list[Path]) -> Iterator[Batch]:
    options = {"batch_size": BATCH_SIZE, "local_shuffle_buffer_size": BUFFER}
    yield from to_the_end(_read(files * 3, BUFFER).iter_torch_batches(**options))


def plain_loop(
    files: list[Path], keep: Callable[[Columns], np.ndarray] | None = None
) -> Iterator[Batch]:
    """Endless. It shuffles the row groups, and then the rows of a buffer's worth of them."""
    opened, chance = list(map(pq.ParquetFile, files)), np.random.default_rng(0)
    groups = [(file, number) for file in opened for number in range(file.num_row_groups)]
    a_window = BUFFER // opened[0].metadata.row_group(0).num_rows
    shuffled = (group for _ in itertools.count() for group in random.sample(groups, len(groups)))
    while True:
        window = itertools.islice(shuffled, a_window)
        table = pa.concat_tables(file.read_row_group(number) for file, number in window)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        order = chance.permutation(np.flatnonzero(keep(columns)) if keep else len(table))
        yield from _slices({name: column.take(order) for name, column in columns.items()})


def _read(files: list[Path], rows_a_block: float, **options: float) -> ray.data.Dataset:
    """A block is a shuffle buffer's worth, so one task reads, filters and shuffles it."""
    blocks = len(files) // round(rows_a_block / pq.read_metadata(files[0]).num_rows)
    paths = list(map(str, files))
    return ray.data.read_parquet(paths, shuffle="files", override_num_blocks=blocks, **options)


def _slices(columns: Columns) -> Iterator[Batch]:
    parts = (torch.from_numpy(column).split(BATCH_SIZE) for column in columns.values())
    return (dict(zip(columns, batch, strict=True)) for batch in zip(*parts, strict=True))
