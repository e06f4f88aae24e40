"""Each check saves at every step of two epochs, resumes from each, and compares with the whole.

They run in one process, or in each of several that share `folder`.
"""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch

import raydl
from raydl import collate, sources
from tests.helpers.support import IN_PROCESS

PADDING = {"input_ids": collate.Padded(mask="attention_mask")}


def make_loaders(folder, readers=IN_PROCESS):
    """Five steps an epoch. Evaluation ends on one row, so one rank gets a filler."""
    chance = np.random.default_rng(0)
    rows = [
        {"input_ids": [n % 16, n // 16, *chance.integers(16, size=n % 3).tolist()], "labels": n % 2}
        for n in range(20)
    ]
    for number in range(2):
        if not (path := Path(folder, f"{number}.jsonl")).exists():
            path.write_text("\n".join(map(str, rows[number::2])).replace("'", '"'))
    stream = sources.Stream(Path(folder, "*.jsonl"), shuffle_buffer=8, lanes=2)
    named = {"table": rows, "stream": stream, "eval": rows[:9]}
    options = {"global_batch_size": 4, "collate": PADDING, "readers": readers}
    in_order = {"eval": raydl.samplers.Sequential()}
    return {
        name: raydl.Loader(source, sampler=in_order.get(name), **options)
        for name, source in named.items()
    }


def ids(input_ids):
    return (input_ids[:, 0] + 16 * input_ids[:, 1]).tolist()


def check_slices(seen):
    """The ranks together see each row once an epoch."""
    parts = [seen]
    if torch.distributed.is_initialized():
        parts *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(parts, seen)
    for epoch in (slice(5), slice(5, 10)):
        assert sorted(n for own in parts for step in own[epoch] for n in step) == list(range(20))
    assert seen[:5] != seen[5:]


def check_lightning(training, evaluation, folder, accumulate=1, estimates=False, **settings):
    """`training()` gives the batches, from their start."""
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    more = settings.pop("more", dict)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.seen, self.saves = torch.nn.EmbeddingBag(16, 2), [], {}

        def training_step(self, batch):
            self.seen.append(ids(batch["input_ids"]))
            return torch.nn.functional.cross_entropy(
                self.layer(batch["input_ids"]), batch["labels"]
            )

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    class Saving(lightning.Callback):
        def save(self, trainer, model, when):
            # Gradients that are still being accumulated are in no checkpoint.
            if model.seen and not trainer.fit_loop._should_accumulate():
                model.saves[path := f"{folder}/{when}-{len(model.seen)}.ckpt"] = len(model.seen)
                trainer.save_checkpoint(path)

        def on_train_batch_end(self, trainer, model, *_):
            self.save(trainer, model, "batch")

        def on_validation_end(self, trainer, model):
            self.save(trainer, model, "validation")

        def on_train_epoch_end(self, trainer, model):
            self.save(trainer, model, "epoch")

    def fit(callbacks, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=2,
            accumulate_grad_batches=accumulate,
            callbacks=callbacks,
            accelerator="cpu",
            enable_checkpointing=False,
            **quiet,
            **settings,
            **more(),
        )
        trainer.fit(model := Model(), training(), evaluation, ckpt_path=checkpoint)
        return model

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", ".*gets a filler")
        whole = fit([Saving()])
        check_slices(whole.seen)
        assert len(whole.saves) >= 10 // accumulate + 2
        for path, done in whole.saves.items():
            resumed = fit([], path)
            assert resumed.seen == whole.seen[done:], (path, resumed.seen, whole.seen)
            assert resumed.layer.weight.equal(whole.layer.weight), path


def check_transformers(training, evaluation, folder, accumulate=1, prepare=lambda trainer: trainer):
    from examples.transformers_trainer import make_trainer

    steps = -(-5 // accumulate)
    seen_by_step = {}  # Before version 5, accumulation runs on across the end of a stream.

    def fit(checkpoint=None):
        trainer = make_trainer(
            training(),
            evaluation,
            str(folder),
            max_steps=2 * steps,
            gradient_accumulation_steps=accumulate,
            eval_steps=2,
            **({"save_strategy": "no"} if checkpoint else {"save_steps": 1}),
        )
        seen = []

        def note(model, _, inputs):
            seen.extend([ids(inputs["input_ids"])] * model.training)
            if model.training and not checkpoint:
                seen_by_step[trainer.state.global_step + 1] = len(seen)

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        prepare(trainer).train(resume_from_checkpoint=checkpoint)
        trainer.accelerator.wait_for_everyone()
        return trainer, seen

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*gets a filler")
        whole, seen = fit()
        check_slices(seen)
        found = whole.predict(evaluation)
        assert found.metrics["test_count"] == 9
        assert found.label_ids.tolist() == [n % 2 for n in range(9)]
        loss = torch.nn.functional.cross_entropy(*map(torch.tensor, found[:2]))
        assert abs(found.metrics["test_loss"] - loss) < 1e-5
        for step in range(1, 2 * steps):
            resumed, rest = fit(f"{folder}/checkpoint-{step}")
            assert rest == seen[seen_by_step[step] :], (step, rest, seen)
            assert resumed.model.classifier.weight.equal(whole.model.classifier.weight), step


def check_accelerate(training, folder):
    from accelerate import Accelerator

    def fit(start):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        torch.manual_seed(0)
        layer = torch.nn.EmbeddingBag(16, 2)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        model, optimizer, batches = accelerator.prepare(layer, optimizer, training())
        accelerator.register_for_checkpointing(batches)
        if start:
            accelerator.load_state(f"{folder}/{start}")
        seen = []
        while start + len(seen) < 10:
            for batch in batches:
                with accelerator.accumulate(model):
                    scores = model(batch["input_ids"])
                    accelerator.backward(torch.nn.functional.cross_entropy(scores, batch["labels"]))
                    optimizer.step()
                    optimizer.zero_grad()
                seen.append(ids(batch["input_ids"]))
                if accelerator.sync_gradients and not start:
                    accelerator.save_state(f"{folder}/{len(seen)}")
        accelerator.wait_for_everyone()
        return seen, layer.weight

    seen, weight = fit(0)
    check_slices(seen)
    for start in (2, 4, 5, 7, 9):  # Accumulation also ends with the epoch, after five steps.
        rest, resumed = fit(start)
        assert rest == seen[start:] and resumed.equal(weight)


if __name__ == "__main__":  # Under torchrun: each trainer is given a whole loader.
    import sys

    # Transformers 4.57 loads an optimizer onto "cpu:0", which torch 2.6 does not know.
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, location: storage if location == "cpu:0" else None
    )
    root = Path(sys.argv[1])
    evaluation = make_loaders(root)["eval"]
    for kind in ("table", "stream"):
        fresh = lambda kind=kind: make_loaders(root)[kind]  # noqa: E731
        check_accelerate(fresh, root / f"accelerate-{kind}")
        check_transformers(fresh, evaluation, root / f"transformers-{kind}", 2)
        ddp = {"strategy": "ddp", "devices": 2, "val_check_interval": 3}
        check_lightning(fresh, evaluation, root / f"lightning-{kind}", 2, True, **ddp)
    print("All alike.")
