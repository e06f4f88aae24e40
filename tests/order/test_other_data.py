"""A state notices data that only looks like its own."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow.compute as pc
import pytest
import torch

import raydl
from raydl import sources
from tests.helpers.release_cases import steps_of
from tests.helpers.support import loader

WORDS = [f"word {n}" for n in range(40)]
FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "states_format_2.json"


def pairs(root):
    """Each builds one of two sources, which are equally long."""
    # The stored state knows the file's size, which depends on the pyarrow that wrote it.
    path = shutil.copy(FORMAT_2.with_suffix(".parquet"), root / "a.parquet")
    (root / "b.csv").write_text("a,b\n" + "".join(f"{n},{n + 40}\n" for n in range(40)))
    table, tensors = datasets.Dataset.from_dict({"s": WORDS}), torch.arange(40)
    return {
        "strings": lambda other: sources.Table({"s": WORDS[:: -1 if other else 1]}),
        "columns": lambda other: sources.Stream(
            root / "b.csv", shuffle_buffer=8, columns=["ab"[other]]
        ),
        "stream filter": lambda other: sources.Stream(
            root / "b.csv", shuffle_buffer=0, filter=pc.field("a") != int(other)
        ),
        "filter": lambda other: sources.Parquet(path, filter=pc.field("a") != int(other)),
        "shuffled": lambda other: table.shuffle(seed=int(other)),
        "subset": lambda other: torch.utils.data.Subset(tensors, range(other, other + 30)),
    }


@pytest.mark.parametrize(
    "name", ["strings", "columns", "stream filter", "filter", "shuffled", "subset"]
)
def test_other_data_is_noticed_and_a_stored_state_resumes(tmp_path, name):
    build, stored = pairs(tmp_path)[name], json.loads(FORMAT_2.read_text())[name]
    assert stored["state"]["format_version"] == 2
    with pytest.raises(raydl.StateMismatchError):
        loader(build(True), 4).load_state_dict(stored["state"])
    same = loader(build(False), 4)
    same.load_state_dict(stored["state"])
    assert [digest for digest, _ in steps_of(same, 12)] == stored["next"]


def test_class_names_are_kept(tmp_path):
    features = datasets.Features({"label": datasets.ClassLabel(names=["cat", "dog"])})
    table = datasets.Dataset.from_dict({"label": [1, 0]}, features)
    table.to_parquet(tmp_path / "a.parquet")
    assert sources.Parquet(tmp_path).classes == sources.Concat([table]).classes == ["cat", "dog"]
