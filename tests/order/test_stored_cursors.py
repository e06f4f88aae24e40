"""Stored states of iterable datasets and Ray pipelines, from the second release and in format 3."""

import itertools
import json
from pathlib import Path

import pyarrow as pa
import pytest
from torch.utils.data import get_worker_info

import raydl
from raydl import sources

STORED = Path(__file__).parents[1] / "fixtures" / "states_with_cursors.json"
STEPS = 9


class Whole:
    def __iter__(self):
        return ({"n": n} for n in range(400))


class Divided:
    given = 0

    def __iter__(self):
        worker = get_worker_info()
        for n in range(worker.id, 400, worker.num_workers)[self.given :]:
            self.given += 1
            yield {"n": n}

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def pipeline():
    import ray

    table = pa.table({"n": range(400), "path": [f"/data/{n}.jpg" for n in range(400)]})
    return sources.RayDataset(ray.data.from_arrow([table[:99], table[99:]]), materialize=False)


SOURCES = {
    "whole": lambda: sources.Iterable(Whole(), lanes=2),
    "divided": lambda: sources.Iterable(Divided(), lanes=2),
    "pipeline": pipeline,
}


def build(name):
    return raydl.Loader(SOURCES[name](), global_batch_size=16, readers=raydl.Readers(per_shard=0))


@pytest.mark.parametrize(
    "name", ["whole", "divided", pytest.param("pipeline", marks=pytest.mark.ray)]
)
def test_they_resume_and_format_3_is_still_what_is_saved(name, request):
    if name == "pipeline":
        request.getfixturevalue("cluster")
    stored = json.loads(STORED.read_text())[name]
    with build(name) as made:
        list(itertools.islice(made, STEPS))
        assert made.state_dict() == {**stored["format 3"], "order_version": 2}
    for version in ("release 2", "format 3"):
        with build(name) as made:
            made.load_state_dict(stored[version])
            rest = [n for batch in made for n in batch["n"].tolist()]
        assert rest[:16] == stored["next"] and sorted(rest) == list(range(16 * STEPS, 400))
