"""The files in cluster/, as far as they can be checked without the services that they are for."""

import json
import re
import shlex
import subprocess
from importlib.resources import files

import jsonschema
import pytest
import yaml

from testbed import programs
from tests.helpers.support import REPOSITORY, run_script

FOLDER = REPOSITORY / "cluster"


def test_the_launcher_file_fits_ray_s_schema_and_is_private():
    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    assert config["provider"]["use_internal_ips"]
    assert "--env RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    for node in config["available_node_types"].values():
        assert node["node_config"]["SecurityGroupIds"]


def test_the_launcher_s_nodes_see_their_gpus_and_take_the_given_key():
    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in config["docker"]["run_options"]
    assert config["auth"]["ssh_private_key"]
    assert all(node["node_config"]["KeyName"] for node in config["available_node_types"].values())


def test_the_launcher_s_commands_are_ray_s():
    from ray.scripts.scripts import start

    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    head, worker = (
        start.make_context("start", shlex.split(config[f"{kind}_start_ray_commands"][-1])[2:])
        for kind in ("head", "worker")
    )
    assert head.params["head"] and head.params["disable_usage_stats"]
    assert worker.params["address"].endswith(f":{head.params['port']}")


def test_usage_statistics_are_off_everywhere():
    off = "RAY_USAGE_STATS_ENABLED=0"
    assert off in (FOLDER / "Dockerfile").read_text().partition("\nENV ")[2]
    assert re.search(f"^export .*{off}", (FOLDER / "slurm.sh").read_text(), re.MULTILINE)
    launcher = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    assert f"--env {off}" in launcher["docker"]["run_options"]
    cluster = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert off in ["{name}={value}".format(**each) for each in container["env"]]


def test_each_slurm_step_takes_the_cores_that_it_offers_to_ray():
    script = (FOLDER / "slurm.sh").read_text().replace("\\\n", "")
    granted = re.findall(r"^#SBATCH .*--cpus-per-task=(\d+)", script, re.MULTILINE)
    step = r"^srun --het-group=(\d) --cpus-per-task=(\d+) .* --num-cpus=(\d+)"
    steps = re.findall(step, script, re.MULTILINE)
    assert steps == [(str(group), granted[group], granted[group]) for group in range(2)]


def test_the_ray_job_has_room_for_its_example():
    job = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]
    cluster, words = job["rayClusterSpec"], job["entrypoint"].split()
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f'"ray[default]=={cluster["rayVersion"]}"' in (FOLDER / "Dockerfile").read_text()

    workers, readers = (int(words[words.index(flag) + 1]) for flag in ("--workers", "--readers"))
    gpu, cpu = cluster["workerGroupSpecs"]
    (resources,) = shlex.split(cpu["rayStartParams"]["resources"])  # KubeRay gives it to a shell.
    assert gpu["maxReplicas"] >= workers
    assert cpu["maxReplicas"] * json.loads(resources)["reader"] >= workers * readers


def test_the_image_is_built_from_files_that_exist():
    copied = re.findall(r"^COPY (.*) \S+$", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
    admitted = re.findall(r"!(.*)", (FOLDER / "Dockerfile.dockerignore").read_text())
    assert sorted(" ".join(copied).split()) == admitted
    assert all((REPOSITORY / path).exists() for path in admitted)


def test_the_image_runs_the_installed_raydl_and_requires_its_kernels():
    *_, last_folder = (FOLDER / "Dockerfile").read_text().split("\nWORKDIR ")
    assert last_folder.startswith("/app\n") and "PYTHONPATH=/app " in last_folder
    assert not re.search(r"^COPY .*\braydl\b", last_folder, re.MULTILINE)
    assert last_folder.endswith('RUN python -c "import raydl._native"\n')


@pytest.mark.parametrize("script", ["cluster/slurm.sh", ".ci/run"])
def test_shell_scripts(script):
    subprocess.run([programs.require("shellcheck"), REPOSITORY / script], check=True)


@pytest.mark.slow
def test_the_example_runs_on_three_local_nodes():
    assert "Rank 0 of 2: 8 batches, 128 samples" in run_script(None, "-m", "cluster.local")
