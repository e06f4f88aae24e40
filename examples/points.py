"""A tiny, unbalanced data set for the examples that are about something else."""

from typing import Any

import torch

import raydl
from raydl import samplers, sources

LABELS = [0] * 90 + [1] * 20 + [2] * 10


def noisy_point(index: int) -> dict[str, Any]:
    """raydl seeds torch for each sample, so even this noise is the same after a restart."""
    return {"x": torch.eye(3)[LABELS[index]] + 0.3 * torch.randn(3), "label": LABELS[index]}


def make_loader(readers: raydl.Readers | None = None) -> raydl.Loader:
    points = sources.Function(noisy_point, len(LABELS))
    sampler = samplers.Balanced(LABELS)
    return raydl.Loader(points, global_batch_size=12, sampler=sampler, readers=readers)
