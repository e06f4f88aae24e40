"""Gathers the results of real rows from all ranks, whose slices may differ in size."""

from typing import Any

import numpy as np

from raydl.integrations.trainers.ranks import is_first_replica
from raydl.order.mesh import Layout
from raydl.runtime.consumer import Consumer


def rows_to_report(consumer: Consumer, layout: Layout) -> np.ndarray:
    """Marks the rows of the latest batch that are no fillers, and that no other rank reports."""
    return consumer.latest.valid & is_first_replica(consumer, layout)


def gather_tensors(accelerator: Any, reported: np.ndarray, outputs: Any) -> Any:
    import torch
    from accelerate.utils import recursively_apply

    def gathered(values: Any) -> Any:
        values = torch.atleast_1d(values)
        if len(values) == len(reported):
            values = values[torch.from_numpy(reported).to(values.device)]
        elif not reported.any():  # It is about the whole batch, which has only fillers.
            values = values[:0]
        counts = accelerator.gather(torch.tensor([len(values)], device=values.device)).tolist()
        padded = values.new_zeros((max(*counts, 1), *values.shape[1:]))
        padded[: len(values)] = values
        by_rank = accelerator.gather(padded).split(len(padded))
        return torch.cat([own[:count] for own, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(gathered, outputs)


def gather_objects(reported: np.ndarray, outputs: Any) -> list[Any]:
    from accelerate.utils import gather_object

    if len(outputs) != len(reported):
        reported = np.full(len(outputs), reported.any())
    return gather_object([each for each, keeps in zip(outputs, reported, strict=True) if keeps])
