"""A Ray Train job that checkpoints mid-epoch, and after any restart goes on at the next batch.

python -m examples.resume --crash-at 13
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig

import raydl
from examples import checkpoints
from examples.points import make_loader

EPOCHS = 3
STEPS_A_CHECKPOINT = 5


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    saved = checkpoints.restore(parts)
    seen, workers = saved.get("seen", []), saved.get("workers", [])
    model = ray.train.torch.prepare_model(network)

    for _epoch in range(shard.epoch, EPOCHS):
        for batch in shard.iter_torch_batches(device="cpu"):
            if shard.rank == 0 and not saved:
                config["mishap"](len(seen))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
            seen.append(global_indices(batch, shard.world_size))
            workers.append(shard.world_size)
            if len(seen) % STEPS_A_CHECKPOINT == 0:
                checkpoints.save(parts, seen=seen, workers=workers)


def global_indices(batch: raydl.Batch, world_size: int) -> list[int]:
    gathered: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(gathered, batch.indices.tolist())
    return [index for indices in gathered for index in indices]


def crash_at(step: int | None) -> Callable[[int], None]:
    return lambda now: os._exit(1) if now == step else None


def fit(
    loader: raydl.Loader,
    storage: str,
    scaling: ScalingConfig,
    mishap: Callable[[int], None] = lambda step: None,
    retries: int = 1,
) -> dict[str, Any]:
    """Another call with the same `storage` goes on from the last checkpoint there."""
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"mishap": mishap},
        datasets={"train": loader},
        scaling_config=scaling,
        run_config=RunConfig("resume", storage, failure_config=FailureConfig(retries)),
    )
    return checkpoints.load(trainer.fit().checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crash-at", type=int, help="kill a worker here, after two checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    scaling = ScalingConfig(num_workers=options.workers)
    with tempfile.TemporaryDirectory() as storage:
        final = fit(make_loader(), storage, scaling, crash_at(options.crash_at))
    print(f"Weights after {len(final['seen'])} steps:\n{final['model']['weight']}")
