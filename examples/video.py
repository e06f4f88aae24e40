"""Video classification on Ray Train, from random clips or frame by frame, with exact resume.

python -m examples.video clips --crash-at 45
python -m examples.video frames --data path/to/videos
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from torch import nn

import raydl
from examples import checkpoints
from examples.movies import draw_videos
from raydl import samplers, sources
from raydl import transforms as T

STEPS_A_CHECKPOINT = 20
CROP = [T.RandomResizedCrop(24, scale=(0.8, 1)), T.ToFloat()]


def clip_loader(root: Path) -> raydl.Loader:
    """Batches of shape (N, T, C, H, W). All frames of a clip get the same crop."""
    return raydl.Loader(
        sources.VideoFolder(root),
        global_batch_size=16,
        transform=[T.DecodeVideo(frames=4, stride=2), *CROP],
        last_batch="drop",
    )


def frame_loader(root: Path) -> raydl.Loader:
    """Each row of the batch plays one video after another, a frame a step."""
    videos = sources.VideoFolder(root)
    frames, labels = sources.Frames(list(videos.paths)), videos.labels

    def labelled(sample: dict[str, Any]) -> dict[str, Any]:
        return {**sample, "label": labels[sample["video"]]}

    return raydl.Loader(
        frames,
        global_batch_size=16,
        sampler=samplers.Sequences(frames.lengths),
        transform=[*CROP, T.Map(labelled)],
    )


class Motion(nn.Module):
    """Classifies by how each frame differs from the one before."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, 16, 5),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(16, classes),
        )

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        grey = video.mean(dim=2)
        pairs = torch.stack([grey[:, 1:], 2 * grey.diff(dim=1)], dim=2)
        return self.layers(pairs.flatten(0, 1)).unflatten(0, pairs.shape[:2]).mean(dim=1)


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = Motion(config["classes"])
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    saved = checkpoints.restore(parts)
    losses = saved.get("losses", [])
    # What a model remembers of each row is state too. On other ranks, rows are sliced anew.
    before = saved["memory"].chunk(shard.world_size)[shard.rank] if "memory" in saved else None
    model = ray.train.torch.prepare_model(network)

    epochs = itertools.chain.from_iterable(itertools.repeat(shard.iter_torch_batches(device="cpu")))
    for batch in itertools.islice(epochs, config["steps"] - len(losses)):
        if len(losses) == config["crash_at"] and not saved:
            os._exit(1)
        if "image" in batch:
            now = batch["image"]
            is_new = batch.first[:, None, None, None]
            video = torch.stack([now if before is None else now.where(is_new, before), now], dim=1)
            before = now
        else:
            video = batch["video"]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(video), batch["label"])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) % STEPS_A_CHECKPOINT == 0:
            memory = {} if before is None else {"memory": gathered(before, shard.world_size)}
            checkpoints.save(parts, losses=losses, **memory)


def gathered(rows: torch.Tensor, world_size: int) -> torch.Tensor:
    parts = [torch.empty_like(rows) for _ in range(world_size)]
    torch.distributed.all_gather(parts, rows.contiguous())
    return torch.cat(parts)


def fit(kind: str, root: Path, storage: str, steps: int, crash_at: int | None) -> list[float]:
    """Gives the first worker's loss at each step."""
    classes = len(sources.VideoFolder(root).classes)
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"classes": classes, "steps": steps, "crash_at": crash_at},
        datasets={"train": {"clips": clip_loader, "frames": frame_loader}[kind](root)},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(kind, storage, failure_config=FailureConfig(1)),
    )
    return checkpoints.load(trainer.fit().checkpoint)["losses"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["clips", "frames"])
    parser.add_argument("--data", type=Path, help="a folder for each class; by default, drawn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--crash-at", type=int, help="kill the workers here, after two checkpoints")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.data or draw_videos(Path(scratch, "videos"), 8)
        losses = fit(options.kind, root, scratch, options.steps, options.crash_at)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps.")
