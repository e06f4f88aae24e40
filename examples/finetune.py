"""Fine-tune a tiny Llama on packed chats, with the same result on any number of workers.

The first run, on two workers, is killed. The second goes on from its checkpoint on one worker, with
twice the micro-batches in each step. It ends with the weights of an undisturbed run.

python -m examples.finetune
"""

import contextlib
import json
import os
import random
import signal
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import tokenizers
import torch
import torch.distributed as dist
import transformers

import raydl
from examples import checkpoints
from raydl import collate, sources
from raydl import transforms as T

LENGTH = 48
GLOBAL_BATCH_SIZE = 8
MICRO_BATCH_SIZE = 2
EPOCHS = 2
KILL_AT = (1, 3)  # An epoch and a step.
STEPS_A_CHECKPOINT = 2

ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot"}
WORDS = ["<end>", "user", "assistant", "what", "does", "the", "say", "it", "says"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_data(folder: Path) -> None:
    """Writes chats of one to three rounds, and a tokenizer that knows their words."""
    chance = random.Random(0)
    with open(folder / "chats.jsonl", "w") as file:
        for _ in range(120):
            messages = []
            for animal in chance.sample(list(ANIMALS), chance.randint(1, 3)):
                messages.append({"role": "user", "content": f"what does the {animal} say"})
                messages.append({"role": "assistant", "content": f"it says {ANIMALS[animal]}"})
            print(json.dumps({"messages": messages}), file=file)

    words = [*WORDS, *ANIMALS, *ANIMALS.values()]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder / "tokenizer")


def make_loader(folder: Path, **options: Any) -> raydl.Loader:
    chat = T.Chat(folder / "tokenizer")
    chats = sources.Stream(folder / "chats.jsonl", shuffle_buffer=1000, preprocess=[chat], lanes=2)
    rows = sources.Pack(chats, LENGTH, split=False)
    return raydl.Loader(
        rows, global_batch_size=GLOBAL_BATCH_SIZE, collate=collate.Flattened(), **options
    )


def make_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS) + 2 * len(ANIMALS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)


def in_steps(batches: Iterable[raydl.Batch]) -> Iterator[list[raydl.Batch]]:
    """Yields the micro-batches of each step."""
    step = []
    for batch in batches:
        step.append(batch)
        if batch.ends_step:
            yield step
            step = []


def accumulate(model: Any, step: list[raydl.Batch]) -> float:
    """Finds the gradient of the mean loss over the label tokens of all ranks, and that loss."""
    tokens = torch.stack([(batch["labels"] != -100).sum() for batch in step]).sum()
    dist.all_reduce(tokens)
    total = torch.zeros((), device=tokens.device)
    for batch in step:
        is_quiet = not batch.ends_step and hasattr(model, "no_sync")  # One exchange a step.
        with model.no_sync() if is_quiet else contextlib.nullcontext():
            loss = model(**batch, num_items_in_batch=tokens).loss
            (loss * dist.get_world_size()).backward()  # The ranks' gradients are averaged.
        total += loss.detach()
    dist.all_reduce(total)
    return total.item()


def train(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    network, optimizer = make_model()
    model = ray.train.torch.prepare_model(network)
    parts = {"model": network, "optimizer": optimizer, "data": shard}
    losses = checkpoints.restore(parts).get("losses", [])

    for epoch in range(shard.epoch, EPOCHS):
        for step in in_steps(shard.iter_torch_batches()):
            losses.append(accumulate(model, step))
            if (epoch, step[0].step) == config["kill_at"] and shard.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
            if len(losses) % STEPS_A_CHECKPOINT == 0:
                checkpoints.save(parts, losses=losses)
    checkpoints.save(parts, losses=losses)


def fit(loader: raydl.Loader, folder: Path, workers: int, kill_at: object = None) -> dict[str, Any]:
    """Ray Train gives a run the last checkpoint of the same name."""
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"kill_at": kill_at},
        datasets={"train": loader},
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(name="run", storage_path=str(folder)),
    )
    return checkpoints.load(trainer.fit().checkpoint)


def train_undisturbed(folder: Path) -> dict[str, torch.Tensor]:
    """Returns the weights after training in this process, on whole global batches."""
    model, optimizer = make_model()
    loader = make_loader(folder, readers=raydl.Readers(per_shard=0))
    for _ in range(EPOCHS):
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def main(folder: Path, readers: raydl.Readers | None = None) -> list[float]:
    write_data(folder)
    loader = make_loader(folder, micro_batch_size=MICRO_BATCH_SIZE, readers=readers)
    try:
        fit(loader, folder, workers=2, kill_at=KILL_AT)
    except ray.train.TrainingFailedError:
        print("Two workers were stopped. One goes on from their checkpoint.")
    final = fit(loader, folder, workers=1)

    torch.testing.assert_close(final["model"], train_undisturbed(folder), atol=1e-4, rtol=0)
    print("The weights are those of an undisturbed run, within rounding.")
    return final["losses"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"Loss: {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")
