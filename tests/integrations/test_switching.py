"""Five DataLoader scripts give the same global batches under either launcher, on any world."""

import numpy as np
import pytest
import ray.train
import ray.train.torch

from tests.helpers.support import run_script
from tests.integrations import switching

pytestmark = pytest.mark.slow


def under_torchrun(folder, world, per_shard):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={world}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run_script(None, *launch, "-m", switching.__name__, folder, f"torchrun{world}", per_shard)
    return switching.global_batches(folder, f"torchrun{world}", world)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    import h5py

    folder = tmp_path_factory.mktemp("scripts")
    with h5py.File(folder / "fields.h5", "w") as file:
        file["before"] = file["after"] = np.linspace(1, 2, 96, dtype=np.float32).reshape(24, 4)
    return folder


@pytest.fixture(scope="module")
def expected(scratch):
    found = under_torchrun(scratch, world=1, per_shard=0)
    for name, steps in found.items():
        assert len(steps) == 6 and steps[:3] != steps[3:], name
        assert sum(map(len, steps)) == (46 if name == "speech" else 48), name
    assert max(len(row) for step in found["speech"][3:] for row in step) > 4
    return found


def test_under_torchrun(scratch, expected):
    assert under_torchrun(scratch, world=2, per_shard=1) == expected


@pytest.mark.parametrize(("world", "per_shard"), [(1, 0), (2, 1)])
def test_under_ray_train(cluster, scratch, expected, tmp_path, world, per_shard):
    def train():
        from tests.integrations.switching import run_all

        run_all(scratch, f"ray{world}", per_shard)

    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=world),
        run_config=ray.train.RunConfig("run", str(tmp_path)),
    ).fit()
    assert switching.global_batches(scratch, f"ray{world}", world) == expected
