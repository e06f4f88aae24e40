"""The examples for Lightning, Ray Tune and torchrun."""

import re

import pytest

import raydl
from examples.points import make_loader
from tests.helpers.support import IN_PROCESS, eventually, no_actors, run_script


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("as_shard", [False, True])
def test_lightning_resumes_from_its_own_checkpoint(tmp_path, as_shard):
    from examples import lightning_resume

    def build():
        made = make_loader(IN_PROCESS)
        return made.iterator().iter_torch_batches() if as_shard else made

    whole = lightning_resume.fit(build(), tmp_path)
    assert whole.seen == [(epoch, step) for epoch in range(3) for step in range(10)]
    for name, step in {
        "step=4": 4,
        "step=14": 14,
        "step=20": 20,
        "epoch=0": 10,
        "epoch=1": 20,
    }.items():
        resumed = lightning_resume.fit(build(), tmp_path, f"{name}.ckpt")
        assert resumed.seen == whole.seen[step:]
        assert resumed.layer.weight.equal(whole.layer.weight)


@pytest.mark.slow
def test_two_tune_trials_share_one_loader(cluster, tmp_path):
    from examples import tune

    made = make_loader(raydl.Readers(per_shard=1))
    results = tune.search(made, str(tmp_path))
    assert [each.metrics["last_batch"] for each in results] == [made.plan(1)[-1].tolist()] * 2
    assert results.get_best_result().config == {"lr": 0.5}
    eventually(no_actors)


@pytest.mark.slow
def test_torchrun_gives_each_process_its_slice():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = run_script(None, *launch, "-m", "examples.torchrun")
    last = make_loader().plan(2)[-1].tolist()
    ranks = sorted(
        re.findall(r"rank \d ended on (.*) with loss (.*)", output),
        key=lambda r: r[0] != str(last[:6]),
    )
    assert [indices for indices, _ in ranks] == [str(last[:6]), str(last[6:])]
    assert all(float(loss) < 0.6 for _, loss in ranks)
