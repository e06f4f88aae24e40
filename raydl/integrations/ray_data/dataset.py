"""A loader's epoch as a lazy Ray dataset."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from raydl.batching.targets import ToNumpy
from raydl.errors import ArgumentError
from raydl.integrations.ray_data import formats
from raydl.order.position import Position
from raydl.runtime.consumer import Consumer
from raydl.runtime.spec import ShardSpec


def to_dataset(spec: ShardSpec, epoch: int) -> Dataset:
    order = spec.order
    steps = None
    if order.has_indices:
        steps = order.sampling().num_steps(epoch, spec.rank.part.last_batch == "drop")
    if Consumer(spec).is_endless(epoch):
        raise ArgumentError("An endless epoch cannot be a dataset.")
    if spec.pipeline.collation.takes_whole_samples:
        raise ArgumentError("A collate function's results, or Flattened's, cannot be rows.")
    dataset = ray.data.read_datasource(LoaderDatasource(spec, epoch, steps))
    dataset.context.execution_options.preserve_order = True
    return dataset


class LoaderDatasource(Datasource):
    def __init__(self, spec: ShardSpec, epoch: int, steps: int | None) -> None:
        super().__init__()
        self._shared = ray.put(spec)
        self._epoch = epoch
        self._steps = steps

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: object, **__: object) -> list[ReadTask]:
        bounds = [0, sys.maxsize]  # A stream's steps are found only by reading those before.
        if self._steps is not None:
            # Every task has a start-up to pay for, such as a window of chunks, so there are few.
            cpus = int(ray.cluster_resources().get("CPU", 1))
            count = max(min(parallelism, self._steps, 2 * cpus), 1)
            bounds = (np.arange(count + 1) * self._steps // count).tolist()
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [
            ReadTask(partial(_read_steps, self._shared, self._epoch, range(*steps)), unknown)
            for steps in itertools.pairwise(bounds)
        ]


def _read_steps(shared: ray.ObjectRef, epoch: int, steps: range) -> Iterator[pa.Table]:
    with contextlib.closing(Consumer(ray.get(shared))) as consumer:
        for step in steps:
            if (batch := consumer.batch_at(Position(epoch, step), ToNumpy())) is None:
                return
            yield formats.real_table(batch)
