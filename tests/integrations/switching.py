"""Runs the DataLoader scripts in scripts/ with nothing but the loader's line replaced."""

import json
import os
import re
import sys
import warnings
from pathlib import Path

import torch

import raydl

SCRIPTS = Path(__file__).with_name("scripts")
LOADERS = {
    "classification": "Loader(dataset, global_batch_size=8, {readers}).shard(rank, world)",
    "speech": "Loader(dataset, global_batch_size=8, collate=pad, {readers}).shard(rank, world)",
    "logs": "Loader(Sessions(), global_batch_size=8, {readers}).shard(rank, world)",
    "simulation": "Loader(dataset, global_batch_size=8, {readers})",
    "fraud": "Loader(dataset, global_batch_size=8, sampler=sampler, {readers})",
}


def inputs_of(name, per_shard):
    """Returns the rows that the script's model gets at each step, without their padding."""
    line = LOADERS[name].format(readers=f"readers=raydl.Readers(per_shard={per_shard})")
    original = (SCRIPTS / f"{name}.py").read_text()
    code, count = re.subn(r"loader = DataLoader\(.*", f"loader = raydl.{line}", original)
    assert count == 1
    steps = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Linear | torch.nn.EmbeddingBag):
            steps.append([row[row != 0].tolist() for row in inputs[0]])

    with torch.nn.modules.module.register_module_forward_pre_hook(note), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(code, {"__name__": "__main__", "raydl": raydl})
    return steps


def run_all(folder, run, per_shard):
    os.chdir(folder)
    found = {name: inputs_of(name, per_shard) for name in LOADERS}
    Path(f"{run}-{os.environ['RANK']}.json").write_text(json.dumps(found))


def global_batches(folder, run, world):
    ranks = [json.loads(Path(folder, f"{run}-{rank}.json").read_text()) for rank in range(world)]
    return {
        name: [
            [row for part in parts for row in part]
            for parts in zip(*(rank[name] for rank in ranks), strict=True)
        ]
        for name in LOADERS
    }


if __name__ == "__main__":
    run_all(sys.argv[1], sys.argv[2], int(sys.argv[3]))
