"""Runs a copy of an iterable dataset as one of a DataLoader's workers would."""

import contextlib
import io
import itertools
import json
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from raydl.core import returned, tree
from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.schema import is_tensor
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.data import hugging_face

_ROWS_A_BLOCK = 64  # Saved cursors count blocks, so it never changes.
_LARGEST_STATE = 16_384  # In characters. A larger one holds rows, and is not worth saving.


class WorkerSpec(NamedTuple):
    number: int = 0
    workers: int = 1
    seed: int = 0
    epoch: int = 0
    as_returned: bool = False  # As in `ReadContext`.


class WorkerInfo:
    """What `torch.utils.data.get_worker_info()` gives the dataset. It notes what was looked at."""

    def __init__(self, **facts: object) -> None:
        self._facts = {"rng": None, "worker_method": "multiprocessing", **facts}
        self.asked: set[str] = set()

    def __getattr__(self, name: str) -> object:
        if name not in vars(self).get("_facts", ()):
            raise AttributeError(name)
        self.asked.add(name)
        return self._facts[name]


class Worker:
    """It starts at `block`: from the dataset's `state` there, or else by replaying."""

    def __init__(self, pickled: bytes, spec: WorkerSpec, block: int = 0, *state: Any) -> None:
        self._dataset = dataset = pickle.loads(pickled)
        # Workers may count on equal generators, to shuffle their files alike before dividing them.
        self._generators = OwnGenerators(dataset, only_pipelines=True)
        self._as_sample = returned.as_sample if spec.as_returned else tree.as_sample
        base = key("worker", spec.seed, spec.epoch) >> 33
        self._seed = base + spec.number  # As in a DataLoader, so `seed - id` is the same in all.
        self.info = WorkerInfo(
            id=spec.number, num_workers=spec.workers, seed=self._seed, dataset=dataset
        )
        self._block = block if state else 0
        with self._running("start"):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(spec.epoch)
            if state:
                dataset.load_state_dict(json.loads(json.dumps(*state)))  # It may change its copy.
            self._rows = iter(dataset)
        while self._block < block and self.next_block():
            pass

    def __del__(self) -> None:
        with hugging_face.without_pauses():
            self._rows = iter(())

    @staticmethod
    def rows_before(block: int) -> int:
        return block * _ROWS_A_BLOCK

    def next_block(self) -> list[Row]:
        """Empty at the end."""
        with self._running(self._block):
            self._block += 1
            # A generator may change and yield one dict again and again.
            rows = map(self._as_sample, itertools.islice(self._rows, _ROWS_A_BLOCK))
            return [dict(row) if type(row) is dict else row for row in rows]

    def state(self) -> tuple[Any, ...]:
        """The dataset's own, if it is small and JSON keeps it as it is."""
        with self._running("state"):
            state = self._dataset.state_dict()
        with contextlib.suppress(TypeError, ValueError):
            text = json.dumps(state, allow_nan=False)
            if len(text) <= _LARGEST_STATE and (copy := json.loads(text)) == state:
                return (copy,)
        return ()

    @contextlib.contextmanager
    def _running(self, moment: int | str) -> Iterator[None]:
        # torch has no public way to set it. A test pins this name.
        from torch.utils.data._utils import worker

        with borrowed_globals(), hugging_face.without_pauses():
            own = key("iterable", self._seed, moment)
            seed_globals(own)
            self._generators.seed(own)
            outer, vars(worker)["_worker_info"] = worker.get_worker_info(), self.info
            try:
                yield
            finally:
                vars(worker)["_worker_info"] = outer


def divides_among_workers(pickled: bytes, count: int) -> bool:
    """A dataset that only seeds or logs by its worker's ID would come once from each."""
    workers = [Worker(pickled, WorkerSpec(number, count)) for number in (0, 1)]
    first, second = (worker.next_block() for worker in workers)
    return {"id", "num_workers"} <= workers[0].info.asked and not _are_equal(first, second)


def resumes_exactly(dataset: object, pickled: bytes) -> bool:
    """Some states do not: Hugging Face's leaves out the rows in a shuffle buffer."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return False

    def check() -> bool:
        worker = Worker(pickled, WorkerSpec())
        worker.next_block()
        state = worker.state()
        restored = state and Worker(pickled, WorkerSpec(), 1, *state)
        return bool(restored) and _are_equal(worker.next_block(), restored.next_block())  # type: ignore[union-attr]

    return attempt(check) is True


def _are_equal(first: list[Row], second: list[Row]) -> bool:
    def values(rows: list[Row]) -> list[Any]:
        leaves = (pair for row in rows for pair in tree.leaves(row))
        # A tensor's pickle holds its address.
        return [(path, attempt(_pickled, v.tolist() if is_tensor(v) else v)) for path, v in leaves]

    ours, theirs = values(first), values(second)
    return ours == theirs and not any(isinstance(value, Failure) for _, value in ours)


def _pickled(value: object) -> bytes:
    """Without the memo, which depends on which equal parts are one object."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()
