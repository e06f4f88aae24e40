"""Lightning, Transformers and Accelerate: alone, on two processes, and inside Ray Train."""

import importlib.util
import inspect
import math
import sys
import warnings

import pytest
import ray.train
import ray.train.torch
import torch

import raydl
from raydl import collate
from tests.helpers.support import IN_PROCESS, loader, run_script
from tests.integrations import trainer_runs as runs

both_kinds = pytest.mark.parametrize("kind", ["table", "stream"])


def fresh(folder, kind):
    return lambda: runs.make_loaders(folder)[kind]


@both_kinds
@pytest.mark.parametrize(
    "settings",
    [
        {"limit_val_batches": 0},
        {"estimates": True},
        {"accumulate": 2, "val_check_interval": 2},
        {"accumulate": 2, "estimates": True, "val_check_interval": 3},
    ],
    ids=["plain", "estimates", "accumulates and validates", "all"],
)
def test_lightning(tmp_path, kind, settings):
    runs.check_lightning(fresh(tmp_path, kind), fresh(tmp_path, "eval")(), tmp_path, **settings)


@both_kinds
@pytest.mark.parametrize("accumulate", [1, 2])
def test_transformers(tmp_path, kind, accumulate):
    runs.check_transformers(fresh(tmp_path, kind), fresh(tmp_path, "eval")(), tmp_path, accumulate)


def test_transformers_reads_no_skipped_batch_and_keeps_other_datasets_as_they_were(tmp_path):
    from examples.transformers_trainer import make_loaders, make_trainer

    def fit(checkpoint=None):
        made = make_loaders(IN_PROCESS)
        shard = made["train"].iterator()
        trainer = make_trainer(shard.iter_torch_batches(), made["eval"], str(tmp_path))
        trainer.train(resume_from_checkpoint=checkpoint)
        return shard.metrics()["batches"]

    assert (fit(), fit(str(tmp_path / "checkpoint-6"))) == (21, 10)
    rows = [{"input_ids": [1, 2], "labels": 0}] * 4
    batches = make_trainer(rows, rows, str(tmp_path)).get_train_dataloader()
    assert isinstance(batches, torch.utils.data.DataLoader)


class Uneven(raydl.samplers.Sampler):
    """Its epochs have 2, 4, 1 and 5 steps. A batch is its number in the whole run, twice."""

    def num_steps(self, epoch):
        return [2, 4, 1, 5][epoch.number]

    def batch(self, epoch, step):
        return [[0, 2, 6, 7][epoch.number] + step] * 2


def numbered_fit(folder, checkpoint=None, **settings):
    from examples.transformers_trainer import make_trainer

    rows = [{"input_ids": [number], "labels": 0} for number in range(16)]
    batches = loader(rows, 2, sampler=Uneven())
    settings |= {"eval_strategy": "no", "gradient_accumulation_steps": 1, "num_train_epochs": 4}
    trainer, seen = make_trainer(batches, None, str(folder), **settings), []
    trainer.model.register_forward_pre_hook(
        lambda model, _, inputs: seen.append(int(inputs["input_ids"][0, 0])), with_kwargs=True
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return seen


def test_transformers_loses_no_batch_of_a_longer_epoch(tmp_path):
    assert numbered_fit(tmp_path) == list(range(8))
    assert numbered_fit(tmp_path, tmp_path / "checkpoint-3") == list(range(3, 8))


def test_transformers_refuses_a_checkpoint_without_the_position(tmp_path):
    numbered_fit(tmp_path)
    checkpoint = tmp_path / "checkpoint-3"
    (checkpoint / "raydl_state.json").unlink()
    with pytest.raises(raydl.StateMismatchError, match="ignore_data_skip"):
        numbered_fit(tmp_path, checkpoint)
    assert numbered_fit(tmp_path, checkpoint, ignore_data_skip=True)[0] == 2


@both_kinds
def test_accelerate(tmp_path, kind):
    runs.check_accelerate(fresh(tmp_path, kind), tmp_path)


def test_predictions_come_in_the_order_of_the_data_or_not_at_all(tmp_path):
    from examples.transformers_trainer import make_trainer

    made = runs.make_loaders(tmp_path)
    trainer = make_trainer(None, made["eval"], str(tmp_path))
    for name, advice in [("table", "Sequential"), ("stream", "shuffle_buffer=0")]:
        with pytest.raises(raydl.errors.ArgumentError, match=advice):
            trainer.predict(made[name])
        assert trainer.evaluate(made[name])["eval_count"] == 20


def test_lightning_predicts_in_the_order_of_the_data_or_returns_nothing():
    import lightning

    from tests.integrations.rank_runs import QUIET, in_order

    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return batch["item"].tolist()

    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    assert trainer.predict(Model(), in_order(range(5), 3)) == [[0, 1, 2], [3, 4]]
    with pytest.raises(raydl.errors.ArgumentError, match="Sequential"):
        trainer.predict(Model(), loader(range(50), 3))
    assert trainer.predict(Model(), loader(range(50), 3), return_predictions=False) is None


def test_accelerate_refuses_to_skip_batches():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    with pytest.raises(raydl.errors.ArgumentError, match="register_for_checkpointing"):
        accelerator.skip_first_batches(accelerator.prepare(loader(range(8), 2)), 1)
    theirs = accelerator.prepare(torch.utils.data.DataLoader(range(3)))
    assert list(map(int, accelerator.skip_first_batches(theirs, 1))) == [1, 2]


def test_a_trainer_that_is_imported_after_the_loader_is_wrapped(monkeypatch, tmp_path):
    from raydl.integrations.trainers import imports

    (tmp_path / "late_trainer.py").write_text("COMPLETE = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    imports.when_imported(["late_trainer"], lambda name: seen.append(sys.modules[name].COMPLETE))
    assert importlib.util.find_spec("late_trainer") and not seen
    module = importlib.import_module("late_trainer")
    del sys.modules["late_trainer"]
    assert seen == [True] and inspect.getsource(module).startswith("COMPLETE")


def test_a_trainer_that_lacks_a_wrapped_method_is_refused(monkeypatch, tmp_path):
    import transformers

    from examples.transformers_trainer import make_trainer
    from raydl.integrations import trainers

    trainers.adapt()
    original = transformers.Trainer._get_dataloader.__wrapped__
    monkeypatch.setattr(transformers.Trainer, "_get_dataloader", original)
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    monkeypatch.setattr(trainers, "_unsupported", {})
    trainers._install("transformers.trainer")
    made = runs.make_loaders(tmp_path)
    assert len(list(made["table"])) == 5
    with pytest.raises(raydl.RaydlError, match=r"_save_rng_state.*Install transformers"):
        make_trainer(made["table"], made["eval"], str(tmp_path)).train()


@pytest.mark.slow
@pytest.mark.parametrize(("checks", "world"), [("data_parallel", 2), ("meshes", 4)])
def test_ranks_over_gloo(tmp_path, checks, world):
    run_script(None, "-m", "tests.integrations.rank_runs", checks, world, tmp_path)


@pytest.mark.parametrize(("settings", "count"), [({"max_steps": 3}, 150), ({}, 3 * 120)])
def test_transformers_counts_the_loaders_samples(tmp_path, settings, count):
    from examples.transformers_trainer import make_trainer

    batches = loader([{"input_ids": [1], "labels": 0}] * 120, 50)
    settings |= {"eval_strategy": "no", "save_strategy": "no", "gradient_accumulation_steps": 1}
    metrics = make_trainer(batches, None, str(tmp_path), **settings).train().metrics
    counted = metrics["train_samples_per_second"] * metrics["train_runtime"]
    assert counted == pytest.approx(count, rel=0.02)


def test_deepspeed_learns_the_micro_batch_size(monkeypatch):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(cpu=True)
    plugin = DeepSpeedPlugin(zero_stage=0)
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", plugin)
    assert plugin.is_auto("train_micro_batch_size_per_gpu")
    accelerator.prepare_data_loader(loader(range(20), 5))
    assert plugin.deepspeed_config["train_micro_batch_size_per_gpu"] == 5


def test_trl_trains_as_on_its_own_dataset_and_resumes(tmp_path):
    trl = pytest.importorskip("trl", minversion="1.20")
    import datasets
    import tokenizers
    import transformers

    from tests.integrations.rank_runs import language_model

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1")
    rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(2, 4 + n)) for n in range(8))]

    def fit(data, checkpoint=None, **settings):
        settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
        config = trl.SFTConfig(str(tmp_path), learning_rate=0.01, save_steps=1, **settings)
        trainer = trl.SFTTrainer(
            language_model(), config, train_dataset=data, processing_class=tokenizer
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    def batches():
        padding = {**runs.PADDING, "labels": collate.Padded(value=-100, mask=False)}
        return loader(rows, 8, collate=padding)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = fit(datasets.Dataset.from_list(rows)).model.state_dict()
        for checkpoint in (None, str(tmp_path / "checkpoint-1")):
            trainer = fit(batches(), checkpoint)
            torch.testing.assert_close(trainer.model.state_dict(), expected, atol=1e-4, rtol=0)
        assert trainer.evaluate(batches())["eval_loss"] < math.log(16)
        with pytest.raises(raydl.errors.ArgumentError, match="would ignore packing="):
            fit(batches(), packing=True)


def test_a_named_mask():
    rows = [{"input_ids": a, "labels": a, "other": b} for a, b in [([1, 2], [1]), ([3], [1, 2])]]
    named = collate.Padded(mask="attention_mask")
    collators = {"input_ids": named, "labels": named, "other": collate.Padded()}
    (batch,) = loader(rows, 2, sampler=[0, 1], collate=collators)
    assert list(batch) == ["input_ids", "attention_mask", "labels", "other", "other_mask"]
    assert batch["attention_mask"].tolist() == [[True, True], [True, False]]
    with pytest.raises(raydl.errors.ArgumentError, match="cannot share the mask"):
        named(rows)


@pytest.mark.slow
def test_all_three_on_two_processes(tmp_path):
    runs.make_loaders(tmp_path)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    assert run_script(None, *launch, "-m", runs.__name__, tmp_path).count("All alike.") == 2


@pytest.mark.slow
def test_both_trainers_inside_ray_train(cluster, tmp_path):
    def train():
        from ray.train.huggingface.transformers import prepare_trainer
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

        def of_ray():
            return {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()]}

        evaluation = ray.train.get_dataset_shard("eval").iter_torch_batches()
        for kind in ("table", "stream"):
            shard = ray.train.get_dataset_shard(kind)
            start = shard.state_dict()

            def training(shard=shard, start=start):
                shard.load_state_dict(start)
                return shard.iter_torch_batches()

            runs.check_transformers(training, evaluation, tmp_path / kind, 2, prepare_trainer)
            settings = {"val_check_interval": 3, "more": of_ray}
            runs.check_lightning(training, evaluation, tmp_path / kind, 2, True, **settings)

    ray.train.torch.TorchTrainer(
        train,
        datasets=runs.make_loaders(tmp_path),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig("run", str(tmp_path)),
    ).fit()


@pytest.mark.slow
def test_the_transformers_example_learns_through_a_crash(cluster, tmp_path):
    from examples import transformers_trainer as example

    metrics = example.fit(example.make_loaders(), str(tmp_path), crash_at=7).metrics
    assert (metrics["step"], metrics["eval_count"], metrics["eval_accuracy"]) == (12, 19, 1)
