"""Ray Tune gives one loader to two trials. Each has readers of its own, and the same batches.

python -m examples.tune
"""

import tempfile

import torch
from ray import tune

import raydl
from examples.points import make_loader


def trial(config: dict[str, float], loader: raydl.Loader) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    with loader:
        for _epoch in range(2):
            for batch in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                loss.backward()
                optimizer.step()
            tune.report({"loss": loss.item(), "last_batch": batch.indices.tolist()})


def search(loader: raydl.Loader, storage: str) -> tune.ResultGrid:
    return tune.Tuner(
        tune.with_parameters(trial, loader=loader),
        param_space={"lr": tune.grid_search([0.001, 0.5])},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        # Each trial believes that it has the node to itself, so say how many readers it may have.
        results = search(make_loader(raydl.Readers(per_shard=1)), storage)
        print("The best:", results.get_best_result().config)
