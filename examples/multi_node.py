"""Trains on a running cluster, with readers on its CPU nodes. Every file in cluster/ runs this.

python -m examples.multi_node --data s3://bucket/photos --storage s3://bucket/runs --gpu
"""

import argparse

import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig

import raydl
from examples import checkpoints
from examples.demo import make_model
from raydl import sources
from raydl import transforms as T


def train(config: dict[str, int]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = make_model(config["classes"]).to(ray.train.torch.get_device())
    optimizer = torch.optim.AdamW(network.parameters())
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    checkpoints.restore(parts)
    model = ray.train.torch.prepare_model(network)

    for _epoch in range(shard.epoch, config["epochs"]):
        for batch in shard.iter_torch_batches():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        checkpoints.save(parts, stats=shard.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="an image folder that every node can read")
    parser.add_argument("--storage", required=True, help="a place that every node can write to")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--readers", type=int, default=2, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    photos = sources.ImageFolder(options.data)
    loader = raydl.Loader(
        photos,
        global_batch_size=options.batch_size,
        transform=[T.Decode(), T.RandomResizedCrop(64), T.Normalize(mean=0.45, std=0.25)],
        last_batch="drop",
        # Only the CPU nodes offer "reader", so no reader can take a CPU that a worker needs.
        readers=raydl.Readers(
            per_shard=options.readers, placement="spread", resources={"CPU": 1, "reader": 1}
        ),
    )
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"classes": len(photos.classes), "epochs": options.epochs},
        datasets={"train": loader},
        scaling_config=ScalingConfig(
            num_workers=options.workers,
            use_gpu=options.gpu,
            resources_per_worker=None if options.gpu else {"CPU": 1, "trainer": 1},
        ),
        run_config=RunConfig(storage_path=options.storage, failure_config=FailureConfig(3)),
    ).fit()
    print(checkpoints.load(result.checkpoint)["stats"])


if __name__ == "__main__":
    main()
