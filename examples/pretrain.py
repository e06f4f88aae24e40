"""Pretrain a tiny GPT on a 70/30 mix of prose and code, tokenized and packed on the fly.

The first run is killed. The second resumes on another number of workers, and sees the same tokens.

python -m examples.pretrain [--tokenizer openai-community/gpt2]
"""

import argparse
import itertools
import os
import signal
import tempfile
import zlib
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from tokenizers import Tokenizer
from torch import nn

import raydl
from examples import checkpoints, corpus
from raydl import sources
from raydl import transforms as T

LENGTH, BATCH_SIZE, WIDTH, HEADS = 64, 8, 64, 2
STEPS, STEPS_A_CHECKPOINT, KILL_AT = 40, 10, 25


def make_loader(folder: Path, tokenizer: Tokenizer, **options: Any) -> raydl.Loader:
    tokenize = T.Tokenize(tokenizer)
    prose, code = (
        sources.Stream(folder / name, shuffle_buffer=1000, repeat=True, preprocess=[tokenize])
        for name in ("prose", "code")
    )
    mix = sources.Mix([prose, code], weights=[0.7, 0.3])
    rows = sources.Pack(mix, LENGTH, eos=tokenizer.token_to_id(corpus.EOS))
    return raydl.Loader(rows, global_batch_size=BATCH_SIZE, **options)


class TinyGpt(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        segment_ids: torch.Tensor,
        labels: torch.Tensor,
    ) -> torch.Tensor:
        """The loss. A token sees, and predicts, only tokens of its own document."""
        visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, src_mask=~visible.repeat_interleave(HEADS, dim=0))
        return nn.functional.cross_entropy(self.head(hidden[:, :-1]).mT, labels[:, 1:])


def checksums(batch: raydl.Batch) -> list[int]:
    return [zlib.crc32(row.tobytes()) for row in batch["input_ids"].cpu().numpy()]


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    network = TinyGpt(config["vocabulary"])
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.005)
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    saved = checkpoints.restore(parts)
    losses, seen = saved.get("losses", []), saved.get("seen", [])
    model = ray.train.torch.prepare_model(network)

    for batch in itertools.islice(shard.iter_torch_batches(), STEPS - shard.step):
        if batch.step == config["kill_at"] and shard.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        by_rank: list[Any] = [None] * shard.world_size
        torch.distributed.all_gather_object(by_rank, checksums(batch))
        seen.append(list(itertools.chain(*by_rank)))
        losses.append(loss.item())
        if shard.step % STEPS_A_CHECKPOINT == 0:
            checkpoints.save(parts, losses=losses, seen=seen)


def fit(
    folder: Path, tokenizer: Tokenizer, workers: int, kill_at: int | None = None
) -> dict[str, Any]:
    """Ray Train gives a run the last checkpoint of the same name."""
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"vocabulary": tokenizer.get_vocab_size(), "kill_at": kill_at},
        datasets={"train": make_loader(folder, tokenizer)},
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(name="run", storage_path=str(folder)),
    )
    return checkpoints.load(trainer.fit().checkpoint)


def main(folder: Path, tokenizer_name: str | None = None) -> list[float]:
    prose, code = corpus.documents(modules=20)
    corpus.write_corpus(folder, prose, code)
    if tokenizer_name:
        tokenizer = Tokenizer.from_pretrained(tokenizer_name)
    else:
        tokenizer = corpus.train_tokenizer(prose + code, vocabulary=1000)

    try:
        fit(folder, tokenizer, workers=2, kill_at=KILL_AT)
    except ray.train.TrainingFailedError:
        print(f"Two workers were stopped at step {KILL_AT}. One goes on from their checkpoint.")
    final = fit(folder, tokenizer, workers=1)

    undisturbed = make_loader(folder, tokenizer, readers=raydl.Readers(per_shard=0))
    assert final["seen"] == list(map(checksums, itertools.islice(undisturbed, STEPS)))
    print(f"All {STEPS} steps saw the tokens of an undisturbed run.")
    return final["losses"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="one on the Hugging Face Hub; or else one is trained")
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch), parser.parse_args().tokenizer)
    print(f"Loss: {losses[0]:.2f} to {losses[-1]:.2f}")
