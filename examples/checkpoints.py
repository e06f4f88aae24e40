"""One file in a Ray Train checkpoint holds the model, the optimizer and the loader's position."""

import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train import Checkpoint


def save(parts: dict[str, Any], **extra: Any) -> None:
    """`parts` have a `state_dict()`. The shard's is equal on all ranks, so one copy is enough."""
    state = {**{name: part.state_dict() for name, part in parts.items()}, **extra}
    is_first = ray.train.get_context().get_world_rank() == 0
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        ray.train.report({}, Checkpoint.from_directory(folder) if is_first else None)


def restore(parts: dict[str, Any]) -> dict[str, Any]:
    """Load the run's latest checkpoint into `parts`. Without one, the result is empty."""
    checkpoint = ray.train.get_checkpoint()
    if checkpoint is None:
        return {}
    state = load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return state


def load(checkpoint: Checkpoint) -> dict[str, Any]:
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"), map_location="cpu")
