"""Trains a small classifier on two Ray Train workers: `make demo`, or `make demo DATA=folder`."""

import argparse
import logging
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

import raydl
from cluster.loopback import confine
from examples.shapes import draw_folder
from raydl import samplers, sources
from raydl import transforms as T

WORKERS = 2
SIDE = 48


def make_loaders(folder: Path) -> tuple[dict[str, raydl.Loader], list[str]]:
    photos = sources.ImageFolder(folder)
    if len(photos.classes) < 2:
        sys.exit(f"{folder} needs a subfolder of images for each class, and at least two classes.")
    train, held_out = photos.split([0.8, 0.2], stratify="label")
    normalize = T.Normalize(mean=0.45, std=0.25)
    augment = [T.RandomResizedCrop(SIDE, scale=(0.6, 1)), T.RandomHorizontalFlip()]
    return {
        "train": raydl.Loader(
            train,
            global_batch_size=32,
            transform=[T.Decode(), *augment, normalize],
            last_batch="pad",
        ),
        "validation": raydl.Loader(
            held_out,
            global_batch_size=64,
            sampler=samplers.Sequential(),
            transform=[T.Decode(), T.Resize(SIDE), T.CenterCrop(SIDE), normalize],
            last_batch="pad",
        ),
    }, photos.classes


def make_model(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def train_worker(config: dict[str, Any]) -> None:
    import ray.train.torch

    train = ray.train.get_dataset_shard("train")
    validation = ray.train.get_dataset_shard("validation")
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(make_model(config["classes"]))
    optimizer = torch.optim.AdamW(model.parameters())
    steps = config["epochs"] * len(train)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)

    for epoch in range(config["epochs"]):
        totals = torch.zeros(4)
        model.train()
        for batch in train.iter_torch_batches():
            logits = model(batch["image"])
            losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
            loss = losses[batch.valid].sum()
            optimizer.zero_grad()
            (loss * train.world_size / batch.global_size).backward()
            optimizer.step()
            schedule.step()
            totals[:2] += torch.tensor([loss.item(), batch.valid.sum()])

        model.eval()
        with torch.no_grad():
            for batch in validation.iter_torch_batches():
                right = model(batch["image"]).argmax(1) == batch["label"]
                totals[2:] += torch.tensor([right[batch.valid].sum(), batch.valid.sum()])

        torch.distributed.all_reduce(totals)
        if train.rank == 0:
            config["progress"].put(
                f"epoch {epoch + 1}/{config['epochs']}: training loss {totals[0] / totals[1]:.3f}, "
                f"validation accuracy {totals[2] / totals[3]:.1%}"
            )


def fit(loaders: dict[str, raydl.Loader], config: dict[str, Any], storage: str) -> None:
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    # Ray's own logs would bury the progress lines, so those come through a queue instead.
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False, "include_dashboard": False}
    ray.init(num_cpus=max(WORKERS, len(os.sched_getaffinity(0))), **quiet)
    progress = Queue(actor_options={"num_cpus": 0})

    def show_progress() -> None:
        for _ in range(config["epochs"]):
            print(progress.get(), flush=True)

    printer = threading.Thread(target=show_progress, daemon=True)
    printer.start()
    TorchTrainer(
        train_worker,
        train_loop_config={**config, "progress": progress},
        datasets=loaders,
        scaling_config=ScalingConfig(num_workers=WORKERS),
        run_config=RunConfig(storage_path=storage),
    ).fit()
    printer.join()
    ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            print("Drawing 1,200 labelled JPEGs...", flush=True)
        try:
            folder = options.data or draw_folder(Path(scratch, "shapes"), per_class=300)
            loaders, classes = make_loaders(folder)
        except raydl.RaydlError as error:
            sys.exit(str(error))
        print(f"Training on {len(classes)} classes with {WORKERS} Ray Train workers...", flush=True)

        confine()
        fit(loaders, {"classes": len(classes), "epochs": options.epochs}, scratch)


if __name__ == "__main__":
    main()
