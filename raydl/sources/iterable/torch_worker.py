"""Runs a copy of an iterable dataset as one of a torch DataLoader's workers would."""

import contextlib
import itertools
import json
import pickle
from collections.abc import Iterator
from typing import NamedTuple

from raydl.core import returned, tree
from raydl.core.columns import Row
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.data import hugging_face

ROWS_PER_BLOCK = 64  # Saved cursors count blocks, so it never changes.


class WorkerSpec(NamedTuple):
    """Says which worker to stand in for."""

    number: int = 0
    workers: int = 1
    seed: int = 0
    epoch: int = 0
    as_returned: bool = False  # As in `ReadContext`.


class WorkerInfo:
    """What `torch.utils.data.get_worker_info()` gives the dataset.

    `asked` has the names of the attributes that the dataset has looked at.
    """

    def __init__(self, **facts: object) -> None:
        self._facts = {"rng": None, "worker_method": "multiprocessing", **facts}
        self.asked: set[str] = set()

    def __getattr__(self, name: str) -> object:
        if name not in vars(self).get("_facts", ()):
            raise AttributeError(name)
        self.asked.add(name)
        return self._facts[name]


class TorchWorker:
    """Reads a fresh copy of a dataset in blocks of rows.

    It starts at `block`: by loading the dataset's own `state` there, or else by replaying.
    """

    def __init__(
        self, pickled: bytes, spec: WorkerSpec, block: int = 0, state: object = None
    ) -> None:
        dataset = pickle.loads(pickled)
        self._dataset = dataset
        # Workers may count on equal generators, to shuffle their files alike before dividing them.
        self._generators = OwnGenerators(dataset, only_pipelines=True)
        self._as_sample = returned.as_sample if spec.as_returned else tree.as_sample
        # As in a DataLoader, `seed - id` is the same in all workers.
        base_seed = key("worker", spec.seed, spec.epoch) >> 33
        self._seed = base_seed + spec.number
        self.info = WorkerInfo(
            id=spec.number, num_workers=spec.workers, seed=self._seed, dataset=dataset
        )

        self._next_block = 0
        with self._running("start"):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(spec.epoch)
            if state is not None:
                dataset.load_state_dict(json.loads(json.dumps(state)))  # It may change its copy.
                self._next_block = block
            self._rows = iter(dataset)
        while self._next_block < block:
            if not self.next_block():
                break

    def __del__(self) -> None:
        with hugging_face.without_pauses():
            self._rows = iter(())

    def next_block(self) -> list[Row]:
        """Returns the next rows, or none at the end."""
        with self._running(self._next_block):
            self._next_block += 1
            rows = map(self._as_sample, itertools.islice(self._rows, ROWS_PER_BLOCK))
            # A generator may change and yield one dict again and again.
            return [dict(row) if type(row) is dict else row for row in rows]

    def state_as_json(self) -> str | None:
        """Returns the dataset's own state, unless JSON would not keep it as it is."""
        with self._running("state"):
            state = self._dataset.state_dict()
        with contextlib.suppress(TypeError, ValueError):
            text = json.dumps(state, allow_nan=False)
            if json.loads(text) == state:
                return text
        return None

    @contextlib.contextmanager
    def _running(self, moment: int | str) -> Iterator[None]:
        """Sets up the dataset's surroundings, with random generators seeded for that moment."""
        # torch has no public way to set a worker's info. A test pins this name.
        from torch.utils.data._utils import worker

        with borrowed_globals(), hugging_face.without_pauses():
            seed = key("iterable", self._seed, moment)
            seed_globals(seed)
            self._generators.seed(seed)
            outer_info = worker.get_worker_info()
            vars(worker)["_worker_info"] = self.info
            try:
                yield
            finally:
                vars(worker)["_worker_info"] = outer_info
