"""Six-camera sequences with boxes and intrinsics, through a recurrent model on Ray Train.

python -m examples.cameras
"""

import io
import itertools
import tempfile
from typing import Any

import numpy as np
import ray.train
import ray.train.torch
import torch
from PIL import Image, ImageDraw
from torch import nn

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T

CAMERAS, HIDDEN = 6, 16
CATEGORIES = ["car", "bus"]


class Drives:
    """Stands in for a recording: coloured boxes drift past each camera."""

    def __init__(self, lengths: list[int], size: tuple[int, int] = (160, 96)) -> None:
        self.lengths, self.size = lengths, size
        self.frames = [
            (drive, time) for drive, count in enumerate(lengths) for time in range(count)
        ]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        drive, time = self.frames[index]
        cams = [self._view(drive * CAMERAS + camera, time) for camera in range(CAMERAS)]
        return {"cams": cams, "scene": f"drive-{drive}", "time": time}

    def _view(self, seed: int, time: int) -> dict[str, Any]:
        chance, (width, height) = np.random.default_rng(seed), self.size
        corners = chance.uniform(0, 0.7, (chance.integers(4), 2)) * self.size + (3 * time, 0)
        boxes = np.hstack([corners, corners + height / 4])
        names = chance.choice(CATEGORIES, len(boxes)).tolist()
        image, file = Image.new("RGB", self.size, "grey"), io.BytesIO()
        for box, name in zip(boxes, names, strict=True):
            ImageDraw.Draw(image).rectangle(box.tolist(), "red" if name == "car" else "yellow")
        image.save(file, "JPEG")
        intrinsics = [[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]
        return {"image": file.getvalue(), "boxes": boxes, "labels": names, "K": intrinsics}


def make_loader(drives: Drives, readers: raydl.Readers | None = None) -> raydl.Loader:
    return raydl.Loader(
        sources.Function(drives.__getitem__, len(drives)),
        global_batch_size=4,
        sampler=samplers.Sequences(drives.lengths),
        transform=[
            T.Lookup(CATEGORIES, field="labels"),
            T.Decode(boxes="boxes", per_box=["labels"], intrinsics="K"),
            T.RandomResizedCrop((32, 64), scale=(0.6, 1), ratio=(1.5, 2)),
            T.RandomHorizontalFlip(),
            T.SanitizeBoundingBoxes(),
            T.ColorJitter(brightness=0.2, shared=False),
            T.Normalize(0.5, 0.25),
        ],
        collate={"boxes": collate.Padded(), "labels": collate.Padded(value=-1, mask=False)},
        readers=readers,
    )


class Counter(nn.Module):
    """Counts the objects that each camera sees, with a memory of earlier frames."""

    def __init__(self) -> None:
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, HIDDEN, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.memory = nn.GRUCell(CAMERAS * HIDDEN, CAMERAS * HIDDEN)
        self.head = nn.Linear(CAMERAS * HIDDEN, CAMERAS)

    def forward(self, images: list[torch.Tensor], state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = self.memory(torch.cat([self.eye(image).flatten(1) for image in images], 1), state)
        return self.head(state), state


def train(config: dict[str, int]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(Counter())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = torch.zeros(shard.batch_size, CAMERAS * HIDDEN, device=ray.train.torch.get_device())
    losses, resets = [], 0
    for batch in itertools.islice(shard.iter_torch_batches(), config["steps"]):
        state = state.detach() * ~batch.first[:, None]  # A new drive starts with no memory.
        counts, state = model([cam["image"] for cam in batch["cams"]], state)
        truth = torch.stack([cam["boxes_mask"].sum(1) for cam in batch["cams"]], 1)
        loss = nn.functional.mse_loss(counts, truth.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        resets += int(batch.first.sum())

    figures = {
        "first_loss": np.mean(losses[:10]),
        "last_loss": np.mean(losses[-10:]),
        "resets": resets,
    }
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), f"{folder}/model.pt")
        checkpoint = ray.train.Checkpoint.from_directory(folder) if shard.rank == 0 else None
        ray.train.report(figures, checkpoint)


def fit(storage: str, steps: int = 80) -> dict[str, Any]:
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"steps": steps},
        datasets={"train": make_loader(Drives([5, 8, 6, 9, 7, 4, 8, 6]))},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=storage),
    )
    return trainer.fit().metrics


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        print(fit(storage))
