"""A model trains alike on packed, padded and single documents, however they are divided."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
import transformers

from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import IN_PROCESS, loader, shards
from tests.integrations.rank_runs import QUIET, Regression, in_order, make_trainer

PADDING = {
    "input_ids": collate.Padded(mask="attention_mask"),
    "labels": collate.Padded(value=-100, mask=False),
}


def documents(count=13):
    chance = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        tokens = chance.integers(1, 16, chance.integers(2, 9)).tolist()
        prompt = int(chance.integers(1, len(tokens)))
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


def packed(count=13):
    return sources.Pack(documents(count), 12, split=False)


def llama(attention="sdpa"):
    """Its weights are large, so that attention across documents would show."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.LlamaConfig(num_attention_heads=2, initializer_range=0.5, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_one_by_one(model, rows):
    total = 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0]
        labels = torch.tensor(row["labels"])
        total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
    return total / sum(label != -100 for row in rows for label in row["labels"])


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


LAYOUTS = {
    "packed": lambda: (packed(), None),
    "packed and flattened": lambda: (packed(), collate.Flattened()),
    "flattened": lambda: (documents(), collate.Flattened()),
    "padded": lambda: (documents(), PADDING),
}


@pytest.mark.filterwarnings("ignore:.*gets a filler")
@pytest.mark.parametrize(
    ("layout", "attention"),
    [*((layout, "sdpa") for layout in LAYOUTS), ("packed", "eager"), ("flattened", "eager")],
)
def test_the_loss_and_gradients_are_those_of_single_documents(layout, attention):
    model = llama(attention)
    expected = loss_one_by_one(model, documents())
    expected_gradients = gradients(model, expected)
    source, collator = LAYOUTS[layout]()
    for world, size, last_batch in [(1, 5, "partial"), (2, 3, "pad"), (4, 1, "partial")]:
        made = loader(source, 16, micro_batch_size=size, collate=collator, last_batch=last_batch)
        batches = [batch for shard in shards(made, world) for batch in shard]
        tokens = sum((batch["labels"] != -100).sum() for batch in batches)
        loss = sum(model(**batch, num_items_in_batch=tokens).loss for batch in batches)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(model, loss), expected_gradients)


@pytest.mark.parametrize("collator", [None, collate.Flattened()])
def test_the_plain_call_and_flash_attentions_arguments(monkeypatch, collator):
    model = llama()
    expected = loss_one_by_one(model, documents())
    (batch,) = loader(packed(), 16, collate=collator, last_batch="pad")
    torch.testing.assert_close(model(**batch).loss, expected)

    def by_cumulative_lengths(module, query, key, value, mask, **given):
        """It takes the rows end to end, as Transformers gives them to FlashAttention."""
        lengths = given["cu_seq_lens_q"].diff().tolist()
        assert given["cu_seq_lens_k"].equal(given["cu_seq_lens_q"])
        assert given["cu_seq_lens_q"].dtype == torch.int32
        assert given["max_length_q"] == given["max_length_k"] == max(lengths)
        runs = [
            each.transpose(0, 1).flatten(1, 2).split(lengths, 1) for each in (query, key, value)
        ]
        attend = torch.nn.functional.scaled_dot_product_attention
        joined = torch.cat([attend(*run, is_causal=True) for run in zip(*runs, strict=True)], 1)
        return joined.transpose(0, 1).unflatten(0, (len(query), -1)), None

    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "flash_by_hand", by_cumulative_lengths)
    model.config._attn_implementation = "flash_by_hand"
    torch.testing.assert_close(model(**batch).loss, expected)


def test_a_filler_gives_the_plain_call_no_gradient():
    model = llama()
    second = shards(loader(documents(1), 2, collate=collate.Flattened()), 2)[1]
    (filler,) = second
    assert not any(each.any() for each in gradients(model, model(**filler).loss))


def test_a_callers_own_mask_is_left_alone():
    (batch,) = loader(packed(), 16)
    model = llama()
    masked = model(**batch, attention_mask=batch["segment_ids"] > 0)
    assert masked.past_key_values is not None
    assert model(**batch).past_key_values is None


@pytest.mark.parametrize(
    ("name", "message"), [("bloom", "takes no position_ids"), ("mamba", "recurrent layers")]
)
def test_a_model_that_would_join_documents_is_refused(name, message):
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for collator in (None, collate.Flattened()):
        (batch,) = loader(packed(), 16, collate=collator)
        with pytest.raises(ArgumentError, match=message):
            model(**batch)
    (joined,) = loader(packed(), 16, transform=T.Select(["input_ids", "labels"]))
    (padded,) = loader(documents(), 16, collate=PADDING)
    assert model(**joined).loss > 0 and model(**padded).loss > 0


def test_a_model_of_the_users_own_may_pass_the_batch_on():
    class Outer(transformers.PreTrainedModel):
        def forward(self, **inputs):
            return self.inner(**inputs)

    model = Outer(llama().config.__class__(attn_implementation="eager"))
    model.inner = llama()
    (batch,) = loader(packed(), 16)
    torch.testing.assert_close(model(**batch).loss, loss_one_by_one(llama(), documents()))


def trained_plainly(model, batches, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def documents_in(batch):
    rows = zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True)
    return [
        {"input_ids": ids[segments == n].tolist(), "labels": labels[segments == n].tolist()}
        for ids, labels, segments in rows
        for n in range(1, segments.max() + 1)
    ]


def trl_trainer(model, folder, data, **settings):
    trl = pytest.importorskip("trl", minversion="1.20")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1")
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
    config = trl.SFTConfig(folder, max_grad_norm=0, **settings)
    return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [make_trainer, trl_trainer])
def test_a_trainer_takes_a_pack_and_resumes_with_other_micro_batches(tmp_path, make):
    steps = list(map(documents_in, loader(packed(25), 5)))
    expected = trained_plainly(llama(), steps, loss_one_by_one)

    def fit(checkpoint=None, **options):
        batches = loader(packed(25), 5, **options).iterator().iter_torch_batches()
        trainer = make(llama(), str(tmp_path), batches, max_steps=len(steps))
        trainer.args.save_strategy = "no" if checkpoint else "steps"
        trainer.args.save_steps = 1
        trainer.train(resume_from_checkpoint=checkpoint)
        torch.testing.assert_close(trainer.model.state_dict(), expected, atol=1e-4, rtol=1e-4)
        return trainer.args.gradient_accumulation_steps

    assert fit() == 1
    assert fit(micro_batch_size=3) == 2
    first = str(tmp_path / "checkpoint-1")
    assert fit(first, micro_batch_size=1, collate=collate.Flattened()) == 5


ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(44).reshape(11, 4) % 16]


def regression_after(epochs):
    batches = list(in_order(ROWS, 6)) * epochs
    return trained_plainly(Regression(), batches, lambda model, batch: model(**batch)["loss"])


def test_transformers_weights_a_mean_loss_by_the_real_rows_of_each_micro_batch(tmp_path):
    expected = regression_after(epochs=2)
    settings = make_trainer(Regression(), str(tmp_path), num_train_epochs=2).args
    for size, count in [(1, 6), (4, 2), (None, 1)]:  # The same settings serve all three.
        batches = in_order(ROWS, 6, micro_batch_size=size)
        trainer = transformers.Trainer(Regression(), settings, train_dataset=batches)
        trainer.train()
        assert (trainer.state.global_step, settings.gradient_accumulation_steps) == (4, count)
        assert trainer.num_examples(trainer.get_train_dataloader()) == 11
        torch.testing.assert_close(trainer.model.state_dict(), expected)

    batches = in_order(ROWS, 6, micro_batch_size=2)
    trainer = make_trainer(Regression(), str(tmp_path), batches, gradient_accumulation_steps=2)
    with pytest.raises(ArgumentError, match=r"steps=2 contradicts the loader.*3 micro-batches"):
        trainer.train()


def weighted_loss(model, batch, micro_batches):
    """The trainers divide it by their count of micro-batches."""
    return model(**batch)["loss"] * batch.valid.sum() / batch.global_size * micro_batches


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_stream", [False, True])
def test_lightning_resumes_from_any_micro_batch_with_another_count(tmp_path, is_stream):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    source = sources.Preprocess(ROWS, [copy.copy]) if is_stream else ROWS
    saved = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Regression()

        def training_step(self, batch):
            return weighted_loss(self.inner, batch, self.trainer.accumulate_grad_batches)

        def on_train_batch_end(self, *_):
            if not self.trainer.ckpt_path and self.trainer.accumulate_grad_batches == 2:
                saved.append(tmp_path / f"{len(saved)}.ckpt")
                self.trainer.save_checkpoint(saved[-1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    def fit(size, checkpoint=None, **settings):
        settings |= {"accelerator": "cpu", "enable_model_summary": False, **QUIET}
        trainer = lightning.Trainer(max_epochs=2, **settings)
        model = Model()
        trainer.fit(model, loader(source, 4, micro_batch_size=size), ckpt_path=checkpoint)
        return trainer.global_step, model.inner.weight

    expected = fit(None)
    torch.testing.assert_close(fit(2), expected)
    assert len(saved) == 2 * expected[0]
    for checkpoint in saved[:7]:
        for size in (1, None):
            torch.testing.assert_close(fit(size, checkpoint), expected, msg=f"{checkpoint} {size}")
    with pytest.raises(ArgumentError, match="accumulate_grad_batches=3 contradicts"):
        fit(2, accumulate_grad_batches=3)


@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_every_batch_of_epochs_that_differ_in_length(tmp_path):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lengths = [2, 4, 1, 3]
    saved = []

    class Uneven:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return lengths[self.epoch % 4]

        def __iter__(self):
            return iter(range(len(self)))

    def uneven():
        return loader(range(4), 1, sampler=Uneven())

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.seen = []

        def training_step(self, batch):
            self.seen.append(("train", batch.epoch, batch.step))
            return self.weight + 1

        def validation_step(self, batch):
            self.seen.append(("val", batch.epoch, batch.step))

        def save(self, *_):
            if not self.trainer.ckpt_path:
                saved.append((tmp_path / f"{len(saved)}.ckpt", len(self.seen)))
                self.trainer.save_checkpoint(saved[-1][0])

        on_train_batch_end = on_train_epoch_end = on_validation_end = save

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    def fit(checkpoint=None):
        settings = {"accelerator": "cpu", "enable_model_summary": False, **QUIET}
        trainer = lightning.Trainer(max_epochs=4, **settings | {"num_sanity_val_steps": 0})
        model = Model()
        trainer.fit(model, uneven(), uneven(), ckpt_path=checkpoint)
        return model.seen

    def trained(seen):
        return [each for each in seen if each[0] == "train"]

    seen = fit()
    assert seen == [
        (stage, epoch, step)
        for epoch, length in enumerate(lengths)
        for stage in ("train", "val")
        for step in range(length)
    ]
    for checkpoint, done in saved:
        assert trained(fit(checkpoint)) == trained(seen[done:]), checkpoint


@pytest.mark.filterwarnings("ignore:.*gets a filler")
def test_accelerate_steps_where_the_loader_does(tmp_path):
    from accelerate import Accelerator

    def fit(size, checkpoint=None, **settings):
        accelerator = Accelerator(cpu=True, **settings)
        model = Regression()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        batches = in_order(ROWS, 6, micro_batch_size=size)
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        accelerator.register_for_checkpointing(batches)
        if checkpoint:
            accelerator.load_state(checkpoint)
        count = accelerator.gradient_accumulation_steps
        assert count == math.ceil(6 / size)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(weighted_loss(model, batch, count))
                optimizer.step()
                optimizer.zero_grad()
            assert accelerator.sync_gradients == batch.ends_step
            if batch.ends_step and batch.step == 0:
                accelerator.save_state(tmp_path)
        torch.testing.assert_close(model.state_dict(), regression_after(epochs=1))

    fit(2)
    fit(3, tmp_path)
    fit(1, tmp_path, gradient_accumulation_steps=6)
    with pytest.raises(ArgumentError, match="steps=4 contradicts"):
        fit(2, gradient_accumulation_steps=4)


def test_deepspeed_learns_the_accumulation(monkeypatch):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(cpu=True)
    plugin = DeepSpeedPlugin(zero_stage=0)
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", plugin)
    accelerator.prepare_data_loader(loader(range(20), 6, micro_batch_size=2))
    assert plugin.deepspeed_config["train_micro_batch_size_per_gpu"] == 2
    assert plugin.deepspeed_config["gradient_accumulation_steps"] == 3


@pytest.mark.slow
def test_the_example_ends_with_the_same_weights_after_a_kill(cluster, tmp_path, capsys):
    from examples import finetune

    losses = finetune.main(tmp_path, IN_PROCESS)  # It compares the weights.
    assert "Two workers were stopped" in capsys.readouterr().out
    assert losses[-1] < losses[0] - 1
