"""Checks that run in each of several processes over gloo: `python -m ... CHECKS WORLD FOLDER`."""

import copy
import os
import socket
import sys
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, ParallelismConfig

from raydl import samplers, sources
from raydl.errors import ArgumentError
from tests.helpers.support import loader

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


def in_order(source, batch_size, **options):
    return loader(source, batch_size, sampler=samplers.Sequential(), **options)


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def make_trainer(model, folder, data=None, **settings):
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(folder, max_grad_norm=0, **settings)
    return transformers.Trainer(model, arguments, train_dataset=data)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


class Regression(torch.nn.Module):
    """Its loss is a mean over rows, and no label value could mask one."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def forward(self, input_ids, labels):
        return {"loss": ((input_ids / 16 * self.weight).sum(1) - labels[:, 1] / 16).square().mean()}


def check_gradients_of_real_rows(folder):
    tokens = torch.arange(20).reshape(5, 4) % 16
    labels = tokens.index_fill(1, torch.tensor(0), -100)  # Or version 4 would count the first.
    rows = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    collate = {"collate": transformers.default_data_collator}
    for build in (language_model, Regression):
        for count, size, options in [
            (3, 2, {}),
            (3, 2, collate),
            (5, 4, {"last_batch": "pad", **collate}),
            (3, 4, {"last_batch": "pad"}),
            (3, 4, {"on_error": "replace"}),
            (5, 4, {"micro_batch_size": 1, **collate}),
            (3, 4, {"micro_batch_size": 1, "on_error": "replace"}),
        ]:
            expected = build()
            model = copy.deepcopy(expected)
            optimizer = torch.optim.SGD(expected.parameters(), lr=1.0)
            for batch in tokens[:count].split(size):
                optimizer.zero_grad()
                expected(input_ids=batch, labels=batch)["loss"].backward()
                optimizer.step()
            data = in_order(rows[:count], size, **options)
            make_trainer(model, folder, data, num_train_epochs=1).train()
            torch.testing.assert_close(model.state_dict(), expected.state_dict())


def check_gathering():
    accelerator = Accelerator(cpu=True)
    for count, options in [(9, {}), (7, {}), (7, {"last_batch": "pad"})]:
        tensors, objects = [], []
        for batch in accelerator.prepare(in_order(range(count), 4, **options)):
            tensors += accelerator.gather_for_metrics({"n": batch["item"]})["n"].tolist()
            objects += accelerator.gather_for_metrics(list(map(str, batch["item"].tolist())))
        assert tensors == list(map(int, objects)) == list(range(count))


class ShardsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 100, 2))


def check_other_loaders():
    rank = dist.get_rank()
    for source, seed, message in [
        (range(100), rank, "seed is . there and . here"),
        (range(100 + rank), 0, "length is 10. there"),
        (ShardsItself(), 0, "gives other rows.*must not shard itself"),
    ]:
        shard = loader(source, 4, seed=seed).shard(rank, 2)
        if rank == 0:
            next(iter(shard))
        dist.barrier()
        if rank == 1:
            with pytest.raises(ArgumentError, match=f"Rank 0 has another loader.*{message}"):
                next(iter(shard))
    assert len(list(loader(sources.Mix([range(8)]), 4).shard(rank, 2))) == 2


def check_a_look_on_one_rank():
    rank = dist.get_rank()
    whole = in_order(range(8), 4)
    other = in_order(range(6), 2).shard(rank, 2)
    if rank == 0:
        next(iter(whole))
        next(iter(other))
    dist.barrier()
    batches = Accelerator(cpu=True).prepare(whole)
    assert of_all_ranks(next(iter(batches))["item"].tolist()) == [[0, 1], [2, 3]]
    # The loader that the script still holds stands for the prepared one.
    saved = whole.state_dict()
    assert len(list(batches)) == 2
    whole.load_state_dict(saved)
    assert of_all_ranks([batch["item"].tolist() for batch in batches]) == [[[4, 5]], [[6, 7]]]


def check_lightning_without_its_sampler():
    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            seen["training"] = of_all_ranks(batch["item"].tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            seen["validation"] = of_all_ranks(batch["item"].tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1}
    trainer = lightning.Trainer(use_distributed_sampler=False, **settings, **QUIET)
    trainer.fit(Model(), in_order(range(2), 2), in_order(range(2), 2))
    assert seen == {"training": [[0], [1]], "validation": [[0, 1], [0, 1]]}


def data_parallel(folder):
    check_gradients_of_real_rows(folder)
    check_gathering()
    check_other_loaders()
    check_a_look_on_one_rank()
    check_lightning_without_its_sampler()


def check_accelerate_and_transformers(folder, sizes, expected):
    """Accelerate refuses these layouts without a GPU, so its state is given the mesh directly."""
    trainer = make_trainer(Regression(), folder)
    accelerator = trainer.accelerator
    accelerator.state.parallelism_config = ParallelismConfig(**sizes)
    accelerator.state.device_mesh = accelerator.parallelism_config.build_device_mesh("cpu")
    theirs = accelerator.prepare(torch.utils.data.DataLoader(range(4), len(expected[0])))
    assert of_all_ranks(next(iter(theirs)).tolist()) == expected

    replicas = expected.count(expected[0])
    for given in (in_order(range(4), 4), in_order(range(4), 4, replicas=replicas)):
        for batch in accelerator.prepare(given):
            assert of_all_ranks(batch["item"].tolist()) == expected
            assert accelerator.gather_for_metrics(batch["item"]).tolist() == [0, 1, 2, 3]
        trainer.train_dataset = given
        assert of_all_ranks(next(iter(trainer.get_train_dataloader()))["item"].tolist()) == expected
    for given in (in_order(range(4), 4, replicas=3), in_order(range(4), 4).shard(0, 4)):
        with pytest.raises(ArgumentError, match=f"Build the loader with replicas={replicas}"):
            accelerator.prepare(given)


def check_lightning(expected):
    class Model(lightning.LightningModule):
        def configure_model(self):
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def validation_step(self, batch):
            assert of_all_ranks(batch["item"].tolist()) == expected
            self.log("steps", 1.0, batch_size=1)

    def validate(replicas):
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 2)
        trainer = lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, **QUIET)
        return trainer.validate(Model(), in_order(range(4), 4, replicas=replicas), verbose=False)

    assert validate(1) == validate(2) == [{"steps": 1}]
    with pytest.raises(ArgumentError, match="replicas=4, but the trainer"):
        validate(4)


def meshes(folder):
    pairs = [[0, 1], [0, 1], [2, 3], [2, 3]]
    check_accelerate_and_transformers(folder, {"dp_shard_size": 2, "tp_size": 2}, pairs)
    check_accelerate_and_transformers(folder, {"dp_shard_size": 2, "cp_size": 2}, pairs)
    check_accelerate_and_transformers(folder, {"cp_size": 2, "tp_size": 2}, [[0, 1, 2, 3]] * 4)
    check_lightning(pairs)


def run(checks, rank, world, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": world}
    place |= {"LOCAL_WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ["TORCHELASTIC_RUN_ID"] = "checks"  # Or Lightning would start processes itself.
    warnings.simplefilter("ignore")
    globals()[checks](folder)
    dist.barrier()


if __name__ == "__main__":
    checks, world, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    assert transformers.Trainer and transformers.LlamaForCausalLM  # Imported once, before the fork.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(
        lambda rank: run(checks, rank, world, port, folder), nprocs=world, start_method="fork"
    )
