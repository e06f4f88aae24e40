"""Runs examples/multi_node.py on three Ray nodes on this machine: `python -m cluster.local`.

They listen on 127.0.0.1 alone, and ask for a token that ends with this run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.loopback import confine
from examples.shapes import draw_folder

REPOSITORY = Path(__file__).parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an image folder; by default, JPEGs are drawn")
    options = parser.parse_args()
    data = options.data and options.data.expanduser().resolve()
    confine()
    os.environ["PYTHONPATH"] = str(REPOSITORY)
    from ray.cluster_utils import Cluster

    nodes = Cluster(enable_token_auth=True)
    try:
        nodes.add_node(num_cpus=1, resources={"trainer": 1}, include_dashboard=False)
        nodes.add_node(num_cpus=1, resources={"trainer": 1})
        nodes.add_node(num_cpus=2, resources={"reader": 2})
        with tempfile.TemporaryDirectory() as scratch:
            data = data or draw_folder(Path(scratch, "shapes"), per_class=32)
            command = [sys.executable, "-m", "examples.multi_node", "--data", str(data)]
            command += ["--storage", scratch, "--readers", "1", "--batch-size", "32"]
            return subprocess.call(command, env={**os.environ, "RAY_ADDRESS": nodes.address})
    finally:
        nodes.shutdown()


if __name__ == "__main__":
    sys.exit(main())
