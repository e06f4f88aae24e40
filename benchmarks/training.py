"""The whole loop of two Ray Train workers: loading, a light model, and averaging its gradients."""

import json
import time
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from torch import nn

import raydl
from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import CORES, Comparison, turns
from benchmarks.rates import steady_rate
from benchmarks.ray_data import to_the_end
from benchmarks.settings import Settings

PEER, WORKERS = images.RAY_DATA, 2
# The ranks must take the same steps, so these are counts and not times.
SKIPPED, TIMED = 2 * CORES, {PEER: 8 * CORES, "raydl": 24 * CORES}


def train(config: dict[str, Any]) -> None:
    layers = [nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 49, 1000)]
    model = ray.train.torch.prepare_model(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: dict[str, torch.Tensor]) -> int:
        optimizer.zero_grad()
        logits = model(batch["image"][:, :, ::8, ::8] / 255)
        nn.functional.cross_entropy(logits, batch["label"] % 1000).backward()
        optimizer.step()
        return WORKERS * len(logits)

    rates: dict[str, list[float]] = {PEER: [], "raydl": []}
    for number, name in enumerate(config["turns"]):
        shard = ray.train.get_dataset_shard(name)
        if name == "raydl":
            shard.set_epoch(2 * number)  # What it has prefetched while idle is thrown away.
        time.sleep(0.25)
        torch.distributed.barrier()
        batches = shard.iter_torch_batches(batch_size=images.BATCH_SIZE, prefetch_batches=2)
        rates[name].append(steady_rate(to_the_end(batches), step, SKIPPED, TIMED[name]))
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["result"]).write_text(json.dumps(rates))


def two_workers(settings: Settings) -> list[Comparison]:
    # As many steps follow the timed ones as precede them, so the workers are busy throughout.
    batches = {name: WORKERS * (2 * SKIPPED + timed) for name, timed in TIMED.items()}
    source, work = images.repeated(settings.photos, batches["raydl"])
    batch_size, result = WORKERS * images.BATCH_SIZE, settings.scratch / "rates.json"
    loader = raydl.Loader(source, global_batch_size=batch_size, transform=images.augmentation())
    # raydl goes first, or its readers would take over Ray Data's warm workers.
    order = turns(["raydl", PEER], settings.few_rounds + 1)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"turns": order, "result": str(result)},
        datasets={PEER: peers.ray_dataset(work.first(batches[PEER])), "raydl": loader},
        # Workers that reserved CPUs would take them from Ray Data's tasks.
        scaling_config=ray.train.ScalingConfig(
            num_workers=WORKERS, resources_per_worker={"CPU": 0, "memory": 1}
        ),
        run_config=ray.train.RunConfig(storage_path=str(settings.scratch)),
    ).fit()
    warm = {name: own[1:] for name, own in json.loads(result.read_text()).items()}
    return [Comparison("Two Ray Train workers", "images a second", PEER, warm).show()]
