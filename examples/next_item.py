"""Next-item prediction from gzipped TFRecord files of ID sequences, through a restart.

python -m examples.next_item --crash-at 45
"""

import argparse
import gzip
import itertools
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.train
import ray.train.torch
import tfrecord
import torch
from torch import nn

import raydl
from examples import checkpoints
from raydl import collate, sources
from raydl import transforms as T

ITEMS = [f"sku-{number}" for number in range(40)]
STEPS, STEPS_A_CHECKPOINT = 60, 20


def write_histories(folder: Path, files: int = 8, histories: int = 100) -> Path:
    """Shoppers who mostly take the item three places further on."""
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        plain = folder / f"{number:03}.tfrecord"
        writer = tfrecord.TFRecordWriter(str(plain))
        for _ in range(histories):
            moves = chance.choices([3, 7], [9, 1], k=chance.randrange(30))
            places = itertools.accumulate(moves, initial=chance.randrange(len(ITEMS)))
            writer.write({"items": ([ITEMS[n % len(ITEMS)].encode() for n in places], "byte")})
        writer.close()
        plain.with_suffix(".tfrecord.gz").write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
    return folder


def long_enough(row: dict[str, Any]) -> dict[str, Any] | None:
    return row if len(row["items"]) >= 3 else None


def make_loader(folder: Path, batch_size: int = 32, **options: Any) -> raydl.Loader:
    histories = sources.Stream(
        folder,
        columns={"items": pa.list_(pa.string())},
        preprocess=[long_enough],
        shuffle_buffer=8 * batch_size,
        repeat=True,
    )
    return raydl.Loader(
        histories,
        global_batch_size=batch_size,
        transform=[T.Lookup(ITEMS, field="items")],
        collate={"items": collate.Padded(side="left", max_length=20, keep="end")},
        **options,
    )


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(len(ITEMS), 32), nn.Linear(32, len(ITEMS)))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    saved = checkpoints.restore(parts)
    losses = saved.get("losses", [])
    model = ray.train.torch.prepare_model(network)

    for batch in itertools.islice(shard.iter_torch_batches(), STEPS - shard.step):
        if batch.step == config["crash_at"] and shard.rank == 0 and not saved:
            os._exit(1)
        known = batch["items_mask"][:, :-1]
        logits = model(batch["items"][:, :-1])
        loss = nn.functional.cross_entropy(logits[known], batch["items"][:, 1:][known])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if shard.step % STEPS_A_CHECKPOINT == 0:
            checkpoints.save(parts, losses=losses)


def fit(loader: raydl.Loader, storage: str, crash_at: int | None = None) -> dict[str, Any]:
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"crash_at": crash_at},
        datasets={"train": loader},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=storage, failure_config=ray.train.FailureConfig(1)
        ),
    )
    return checkpoints.load(trainer.fit().checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crash-at", type=int, help="kill a worker here, after two checkpoints")
    crash_at = parser.parse_args().crash_at
    with tempfile.TemporaryDirectory() as scratch:
        final = fit(make_loader(write_histories(Path(scratch, "data"))), scratch, crash_at)
    print(f"Loss over {STEPS} steps: {final['losses'][0]:.2f} to {final['losses'][-1]:.2f}")
