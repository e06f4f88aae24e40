"""A program that the fork server runs must behave like one in a process of its own."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers.support import eventually
from tests.startup.fork_client import ADDRESS_VARIABLE

pytestmark = pytest.mark.slow

DESCRIBE = """
import json, os, sys
imported = lambda: [name in sys.modules for name in ("PIL", "torch", "torchvision", "raydl")]
before = imported()
import numpy, torchvision, torch
alike = [before, imported(), sys.argv[1:], os.getcwd(), os.environ["WORD"], input()]
print(json.dumps({"alike": alike, "random": [numpy.random.rand(), torch.rand(1).item()]}))
sys.exit(3)
"""


@pytest.fixture
def start(tmp_path):
    if ADDRESS_VARIABLE not in os.environ:
        pytest.skip("no fork server runs beside a GPU")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()

    def start(code, **variables):
        (tmp_path / "tests/program.py").write_text(code)
        return subprocess.Popen(
            [sys.executable, "-m", "tests.program", "an argument"],
            cwd=tmp_path,
            env={**os.environ, "WORD": "given", **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    return start


def test_a_fork_sees_what_a_fresh_process_sees(start):
    def describe(**variables):
        program = start(DESCRIBE, **variables)
        output, _ = program.communicate("a line\n")
        assert program.returncode == 3
        return json.loads(output)

    fresh = describe(**{ADDRESS_VARIABLE: ""})
    first = describe()
    second = describe()
    assert first["alike"] == second["alike"] == fresh["alike"]
    assert not set(first["random"]) & set(second["random"])


@pytest.mark.parametrize("victim", ["fork", "client"])
def test_a_fork_and_its_client_die_together(start, victim):
    with start("import os; print(os.getpid()); input()") as client:
        fork = int(client.stdout.readline())
        assert fork != client.pid
        os.kill(fork if victim == "fork" else client.pid, signal.SIGKILL)
        assert client.wait(30) == -signal.SIGKILL
        eventually(lambda: not psutil.pid_exists(fork))
