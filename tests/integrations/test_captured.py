"""A change to what a Ray Train function has captured reaches the shard."""

import pytest
import ray.train
from ray import cloudpickle
from ray.train.torch import TorchTrainer
from torch.utils.data import Subset

from raydl import transforms as T
from tests.helpers.support import loader


class Shifted:
    def __init__(self, options=None):
        self.shift = 0
        self.epoch = 0
        self.options = options or {"shift": 0}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.shift + self.epoch + self.options["shift"]

    def __call__(self, sample):
        return sample["item"] + self.shift


def read(name="train"):
    (batch,) = ray.train.get_dataset_shard(name)
    return int(batch["item"])


@pytest.fixture
def fit(monkeypatch):
    """Runs a function on copies, which are pickled apart as Ray Train pickles them."""

    def run(function, config=None, on_arrival=lambda: None, **loaders):
        trainer = TorchTrainer(function, train_loop_config=config, datasets=loaders)
        pickled = cloudpickle.dumps(trainer._get_train_func())
        shards = {
            name: cloudpickle.loads(cloudpickle.dumps(each.iterator()))
            for name, each in loaders.items()
        }
        monkeypatch.setattr(ray.train, "get_dataset_shard", shards.get)
        on_arrival()
        return cloudpickle.loads(pickled)()

    return run


def test_a_dataset_in_the_closure_but_not_its_equal(fit):
    dataset = Shifted()

    def train():
        dataset.shift = 10
        seen = [read(), read(), read("val")]
        dataset.set_epoch(5)
        return [*seen, read()]

    loaders = {"train": loader(Subset(dataset, [0]), 1), "val": loader(Shifted(), 1)}
    assert fit(train, **loaders) == [10, 11, 0, 15]
    assert dataset.shift == 0


def test_a_transform_and_options_in_the_config(fit):
    def train(config):
        config["step"].shift = 100
        config["options"]["shift"] = 10
        return read()

    config = {"step": Shifted(), "options": {"shift": 0}}
    made = loader(Shifted(config["options"]), 1, transform=T.Map(config["step"]))
    assert fit(train, config, train=made) == 110


def test_the_loader_itself(fit):
    made = loader(Shifted(), 1)

    def train():
        made.dataset.shift = 10
        return read()

    assert fit(train, train=made) == 10


IMPORTED = Shifted()


def train_on_imported():
    IMPORTED.shift = 10
    return read()


def test_a_global_of_a_module_that_the_worker_imports(fit, monkeypatch):
    def import_again():
        monkeypatch.setitem(globals(), "IMPORTED", Shifted())

    assert fit(train_on_imported, on_arrival=import_again, train=loader(IMPORTED, 1)) == 10


def test_a_function_that_shares_nothing_travels_alone():
    other = Shifted()
    datasets = {"train": loader(list(range(10_000)), 1)}
    trainer = TorchTrainer(lambda: other.shift, datasets=datasets)
    assert len(cloudpickle.dumps(trainer._get_train_func())) < 10_000
