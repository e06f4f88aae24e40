"""A Ray Train job that learns a tiny robot policy from windows, and goes on after any restart.

python -m examples.policy --crash-at 50
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig

import raydl
from examples import checkpoints
from examples.reaching import CAMERA, draw_demonstrations
from examples.resume import crash_at
from raydl import sources
from raydl import transforms as T

EPOCHS = 6
STEPS_A_CHECKPOINT = 10
HISTORY = [-1, 0]
HORIZON = 8


def make_loader(root: Path, **options: Any) -> raydl.Loader:
    offsets = {CAMERA: HISTORY, "observation.state": HISTORY, "action": range(HORIZON)}
    windows = sources.LeRobot(root, offsets)
    steps = [T.RandomCrop(62), T.Resize((16, 16)), T.ToFloat()]  # One crop for both frames.
    for name in ("observation.state", "action"):
        stats = windows.stats[name]
        steps.append(T.Normalize(stats["mean"], stats["std"], field=name))
    return raydl.Loader(windows, global_batch_size=32, transform=steps, **options)


def loss_of(predicted: torch.Tensor, batch: raydl.Batch) -> torch.Tensor:
    errors = (predicted - batch["action"]).square().mean(-1)  # Shape (B, HORIZON).
    return errors[~batch["action_is_pad"]].mean()


class Policy(torch.nn.Module):
    """It finds some points in each frame, and plans the next actions from those and the state."""

    def __init__(self, points: int = 4) -> None:
        super().__init__()
        self.attend = torch.nn.Conv2d(3, points, 1)
        self.plan = torch.nn.Linear(len(HISTORY) * (2 * points + 2), HORIZON * 2)

    def forward(self, frames: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        axis = torch.linspace(-2, 2, frames.shape[-1], device=frames.device)
        weights = (8 * self.attend(frames.flatten(0, 1))).flatten(2).softmax(-1)
        points = (weights @ torch.cartesian_prod(axis, axis)).reshape(len(frames), -1)
        return self.plan(torch.cat([points, states.flatten(1)], 1)).unflatten(1, (HORIZON, 2))


def make_learner() -> tuple[Policy, torch.optim.Optimizer]:
    torch.manual_seed(0)
    network = Policy()
    return network, torch.optim.Adam(network.parameters(), lr=0.03)


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    network, optimizer = make_learner()
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    saved = checkpoints.restore(parts)
    losses = saved.get("losses", [])
    model = ray.train.torch.prepare_model(network)

    for _epoch in range(shard.epoch, EPOCHS):
        for batch in shard.iter_torch_batches():
            if shard.rank == 0 and not saved:
                config["mishap"](len(losses))
            loss = loss_of(model(batch[CAMERA], batch["observation.state"]), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) % STEPS_A_CHECKPOINT == 0:
                checkpoints.save(parts, losses=losses, was_restarted=bool(saved))
    checkpoints.save(parts, losses=losses, was_restarted=bool(saved))


def fit(
    loader: raydl.Loader, storage: str, workers: int, mishap: Callable[[int], None]
) -> dict[str, Any]:
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"mishap": mishap},
        datasets={"train": loader},
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig("policy", storage, failure_config=FailureConfig(1)),
    )
    return checkpoints.load(trainer.fit().checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crash-at", type=int, help="kill a worker here, after two checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loader = make_loader(draw_demonstrations(Path(folder, "robot"), 40))
        losses = fit(loader, folder, options.workers, crash_at(options.crash_at))["losses"]
    print(f"In {len(losses)} steps, the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
