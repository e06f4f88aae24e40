"""Cells that are interrupted and run again, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers.support import REPOSITORY

SET_UP = """
import gc, os, signal, threading, time
import ray, raydl
from raydl.runtime.pools import processes

gc.disable()  # A large process may go hours without a full collection.

def build():
    return raydl.Loader(range(99), global_batch_size=3, readers=raydl.Readers(per_shard=1))

def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)

def living():
    found = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
    job = ray.get_runtime_context().get_job_id()
    return {each["ActorID"] for each in found if each["JobID"] == job}

def expect(loaders):
    deadline = time.monotonic() + 15
    while len(living()) != 2 * loaders and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(living()) == 2 * loaders, f"{len(living())} actors for {loaders} loaders"
"""
TRAIN = """
loader = build()
batches = iter(loader)
for batch in batches:
    expect(1)
    interrupt()
"""
CELLS = [
    SET_UP,
    TRAIN,
    TRAIN,
    """
del loader, batches
def train(shard):
    for batch in shard:
        interrupt()
train(build().iterator())
""",
    "shown = iter(build()); next(shown); expect(1); [shown]",
    "del shown",
    """
start = processes.ProcessPool._start
processes.ProcessPool._start = lambda pool, reader: interrupt(start(pool, reader))
try:
    next(iter(build()))
finally:
    processes.ProcessPool._start = start
""",
    "expect(0); held = {'train': [iter(build())]}; next(held['train'][0]); expect(1); a = living()",
    "assert next(held['train'][0]).step == 1 and living() == a",
    "other = iter(build()); next(other); expect(1); assert not living() & a",
    "assert next(held['train'][0]).step == 2; expect(2)",
]


@pytest.mark.slow
def test_the_actors_of_earlier_cells_do_not_pile_up(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(book, timeout=120, allow_errors=True).execute(cwd=REPOSITORY)
    outputs = [(number, each) for number, cell in enumerate(book.cells) for each in cell.outputs]
    errors = [(n, each.evalue or each.ename) for n, each in outputs if each.output_type == "error"]
    assert errors == [(number, "KeyboardInterrupt") for number in (1, 2, 3, 6)]
