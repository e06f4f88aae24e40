"""The files in cluster/, as far as they can be checked without the services that they are for."""

import json
import re
import shlex
import shutil
import subprocess
from importlib.resources import files

import jsonschema
import pytest
import yaml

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


@pytest.mark.parametrize("script", ["cluster/slurm.sh", ".ci/run"])
def test_shell_scripts(script):
    beside_python = REPOSITORY / ".venv/tools/bin"
    shellcheck = shutil.which("shellcheck") or shutil.which("shellcheck", path=beside_python)
    if not shellcheck:
        pytest.skip("shellcheck is not installed")
    subprocess.run([shellcheck, REPOSITORY / script], check=True)


@pytest.mark.slow
def test_the_example_runs_on_three_local_nodes():
    assert "Rank 0 of 2: 8 batches, 128 samples" in run_script(None, "-m", "cluster.local")
