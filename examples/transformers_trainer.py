"""Fine-tunes a text classifier with Hugging Face's `Trainer` on Ray Train, and resumes exactly.

python -m examples.transformers_trainer --crash-at 7
"""

import argparse
import contextlib
import os
import tempfile
from typing import Any

import numpy as np
import ray.train
import torch
import transformers
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer

import raydl
from raydl import collate, samplers


def sentences(count: int, seed: int) -> list[dict[str, Any]]:
    """Token IDs. A sentence of class 1 draws them from the upper half of the vocabulary."""
    chance = np.random.default_rng(seed)
    return [
        {"input_ids": 8 * label + chance.integers(8, size=chance.integers(3, 9)), "labels": label}
        for label in chance.integers(2, size=count).tolist()
    ]


def make_loaders(readers: raydl.Readers | None = None) -> dict[str, raydl.Loader]:
    padding = {"input_ids": collate.Padded(mask="attention_mask")}
    options: dict[str, Any] = {"global_batch_size": 8, "collate": padding, "readers": readers}
    return {
        "train": raydl.Loader(sentences(56, seed=0), **options),
        "eval": raydl.Loader(sentences(19, seed=1), sampler=samplers.Sequential(), **options),
    }


def make_trainer(training: Any, evaluation: Any, folder: str, **settings: Any) -> Any:
    transformers.set_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, pad_token_id=None)
    defaults = {
        "num_train_epochs": 3,
        "learning_rate": 0.02,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "average_tokens_across_devices": False,  # This model's loss is a mean already.
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(folder, **{**defaults, **settings}),
        train_dataset=training,
        eval_dataset=evaluation,
        compute_metrics=lambda found: {
            "accuracy": (found.predictions.argmax(axis=1) == found.label_ids).mean(),
            "count": len(found.label_ids),
        },
    )


class Crash(transformers.TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            os._exit(1)


class WaitForTheCheckpoint(transformers.TrainerCallback):
    """Every rank reports a copy of the shared folder, which rank 0 may still be writing."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.distributed.barrier()


def train(config: dict[str, Any]) -> None:
    shards = map(ray.train.get_dataset_shard, ("train", "eval"))
    trainer = make_trainer(*(shard.iter_torch_batches() for shard in shards), config["folder"])
    trainer.add_callback(WaitForTheCheckpoint())
    trainer.add_callback(RayTrainReportCallback())
    checkpoint = ray.train.get_checkpoint()
    trainer.add_callback(Crash(None if checkpoint else config["crash_at"]))
    with checkpoint.as_directory() if checkpoint else contextlib.nullcontext() as saved:
        resume = saved and os.path.join(saved, RayTrainReportCallback.CHECKPOINT_NAME)
        prepare_trainer(trainer).train(resume_from_checkpoint=resume)


def fit(loaders: dict[str, raydl.Loader], storage: str, crash_at: int | None) -> ray.train.Result:
    return TorchTrainer(
        train,
        train_loop_config={"folder": os.path.join(storage, "trainer"), "crash_at": crash_at},
        datasets=loaders,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig("transformers", storage, failure_config=FailureConfig(1)),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crash-at", type=int, help="kill the workers at this optimizer step")
    with tempfile.TemporaryDirectory() as scratch:
        result = fit(make_loaders(), scratch, parser.parse_args().crash_at)
    print(f"Accuracy: {result.metrics['eval_accuracy']:.0%}")
