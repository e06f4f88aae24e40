"""The whole loop of two Ray Train workers: loading, a light model, and averaging its gradients."""

import json
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from torch import nn

import raydl
from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import Comparison, turns
from raydl import sources

PEER, WORKERS = "Ray Data, tuned", 2


def train(config: dict[str, Any]) -> None:
    layers = [nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 49, 1000)]
    model = ray.train.torch.prepare_model(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rates: dict[str, list[float]] = {PEER: [], "raydl": []}
    for number, name in enumerate(config["turns"]):
        shard = ray.train.get_dataset_shard(name)
        if name == "raydl":
            shard.set_epoch(2 * number)  # What it has prefetched while idle is thrown away.
        time.sleep(0.5)
        torch.distributed.barrier()
        started, seen = time.perf_counter(), 0
        for batch in shard.iter_torch_batches(batch_size=images.BATCH_SIZE, prefetch_batches=2):
            optimizer.zero_grad()
            logits = model(batch["image"][:, :, ::8, ::8] / 255)
            nn.functional.cross_entropy(logits, batch["label"] % 1000).backward()
            optimizer.step()
            seen += WORKERS * len(logits)
        rates[name].append(seen / (time.perf_counter() - started))
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["result"]).write_text(json.dumps(rates))


def two_workers(photos: sources.Source, options: Namespace) -> Comparison:
    source, work = images.repeated(photos, 2 * WORKERS * (options.batches // WORKERS))
    batch_size = WORKERS * images.BATCH_SIZE
    loader = raydl.Loader(source, global_batch_size=batch_size, transform=images.augmentation())
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "rates.json")
        order = turns([PEER, "raydl"], options.rounds + 1)
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"turns": order, "result": str(result)},
            datasets={PEER: peers.tuned_dataset(work), "raydl": loader},
            # Workers that reserved CPUs would take them from Ray Data's tasks.
            scaling_config=ray.train.ScalingConfig(
                num_workers=WORKERS, resources_per_worker={"CPU": 0, "memory": 1}
            ),
            run_config=ray.train.RunConfig(storage_path=scratch),
        ).fit()
        warm = {name: own[1:] for name, own in json.loads(result.read_text()).items()}
    return Comparison("Two Ray Train workers", "images a second", PEER, warm, {}).show()
