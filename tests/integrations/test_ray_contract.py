"""What raydl relies on in Ray Train and Ray Data without their documenting it."""

import inspect
import json

import pytest
import ray
import ray.train
from ray.train import DataConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import raydl
from tests.helpers.support import (
    AUGMENT,
    eventually,
    global_batches,
    join,
    loader,
    no_actors,
    rows,
    shards,
)
from tests.integrations.test_captured import Shifted


def test_the_default_data_config_takes_a_loader(photos):
    datasets = {"split": loader(photos, 4), "whole": loader(photos, 4)}
    ranks = DataConfig(datasets_to_split=["split"]).configure(datasets, 2, None, ["a", "b"])
    assert [(r["split"].rank, r["split"].batch_size, r["whole"].batch_size) for r in ranks] == [
        (0, 2, 4),
        (1, 2, 4),
    ]
    assert not callable(datasets["split"])  # Ray Train would call it to get the dataset.


@pytest.mark.parametrize("method", ["iter_batches", "iter_torch_batches", "iter_rows"])
def test_shards_take_all_of_ray_s_arguments(method):
    ours, theirs = (getattr(owner, method) for owner in (raydl.Shard, ray.data.DataIterator))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_a_private_name_that_ray_has_dropped_is_named(monkeypatch):
    monkeypatch.delattr("ray.train.utils._in_ray_train_worker")
    with pytest.raises(
        raydl.RaydlError, match=f"_in_ray_train_worker, which Ray {ray.__version__}"
    ):
        loader(range(8), 4).iterator().iter_torch_batches()


@pytest.mark.slow
def test_a_trainer_with_loaders_and_ray_datasets(cluster, photos, tmp_path):
    captured = Shifted()

    def train():
        shard = ray.train.get_dataset_shard("train")
        shifted = ray.train.get_dataset_shard("captured")
        captured.shift = 10
        seen = {
            "captured": [int(batch["item"]) for batch in shifted],
            "free": ray.available_resources().get("CPU", 0),
            "train": [rows(batch) for _ in range(2) for batch in shard.iter_torch_batches()],
            "whole": sum(len(batch["label"]) for batch in ray.train.get_dataset_shard("whole")),
            "numbers": len(list(ray.train.get_dataset_shard("numbers").iter_rows())),
            "all numbers": len(list(ray.train.get_dataset_shard("all numbers").iter_rows())),
        }
        (tmp_path / f"{shard.rank}.json").write_text(json.dumps(seen))

    numbers = ray.data.from_items(list(range(10)))
    TorchTrainer(
        train,
        datasets={
            "train": raydl.Loader(photos, global_batch_size=8, transform=AUGMENT),
            "whole": loader(photos, 8),
            "captured": loader(captured, 1),
            "numbers": numbers,
            "all numbers": numbers,
        },
        dataset_config=DataConfig(datasets_to_split=["train", "numbers"]),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for seen in ranks:
        assert seen["captured"] == [10]
        assert [seen[name] for name in ("free", "whole", "numbers", "all numbers")] == [
            0,
            26,
            5,
            10,
        ]
    alone = shards(loader(photos, 8, transform=AUGMENT), 1)
    expected = [step[2] for _ in range(2) for step in global_batches(alone)]
    steps = zip(*(seen["train"] for seen in ranks), strict=True)
    assert [list(map(tuple, join(parts))) for parts in steps] == expected
    eventually(no_actors)
