"""A Ray Train job that checkpoints mid-epoch, and after any restart goes on at the next batch.

python -m examples.resume --crash-at 13
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig

import raydl
from raydl import samplers, sources

EPOCHS = 3
STEPS_A_CHECKPOINT = 5
LABELS = [0] * 90 + [1] * 20 + [2] * 10


def noisy_point(index: int) -> dict[str, Any]:
    """raydl seeds torch for each sample, so even this noise is the same after a restart."""
    return {"x": torch.eye(3)[LABELS[index]] + 0.3 * torch.randn(3), "label": LABELS[index]}


def make_loader(readers: raydl.Readers | None = None) -> raydl.Loader:
    points = sources.Function(noisy_point, len(LABELS))
    sampler = samplers.Balanced(LABELS)
    return raydl.Loader(points, global_batch_size=12, sampler=sampler, readers=readers)


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    seen: list[list[int]] = []

    if checkpoint := ray.train.get_checkpoint():
        saved = load(checkpoint)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        shard.load_state_dict(saved["data"])
        seen = saved["seen"]
    model = ray.train.torch.prepare_model(network)

    for _epoch in range(shard.epoch, EPOCHS):
        for batch in shard.iter_torch_batches(device="cpu"):
            if len(seen) == config["crash_at"] and shard.rank == 0 and not checkpoint:
                os._exit(1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
            seen.append(global_indices(batch, shard.world_size))
            if len(seen) % STEPS_A_CHECKPOINT == 0:
                state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
                save({**state, "data": shard.state_dict(), "seen": seen}, shard.rank)


def global_indices(batch: raydl.Batch, world_size: int) -> list[int]:
    gathered: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(gathered, batch.indices.tolist())
    return [index for indices in gathered for index in indices]


def save(state: dict[str, Any], rank: int) -> None:
    """The loader's state is equal on all ranks, so one copy is enough."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        ray.train.report({}, Checkpoint.from_directory(folder) if rank == 0 else None)


def load(checkpoint: Checkpoint) -> dict[str, Any]:
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"))


def fit(
    loader: raydl.Loader, storage: str, workers: int, crash_at: int | None = None, retries: int = 1
) -> dict[str, Any]:
    """Another call with the same `storage` goes on from the last checkpoint there."""
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"crash_at": crash_at},
        datasets={"train": loader},
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig("resume", storage, failure_config=FailureConfig(retries)),
    )
    return load(trainer.fit().checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crash-at", type=int, help="kill a worker here, after two checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage:
        final = fit(make_loader(), storage, options.workers, options.crash_at)
    print(f"Weights after {len(final['seen'])} steps:\n{final['model']['weight']}")
