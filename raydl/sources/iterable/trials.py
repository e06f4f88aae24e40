"""Finds out how an iterable dataset behaves, by running copies of it and comparing their rows."""

import io
import json
import pickle

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.schema import is_tensor
from raydl.errors import ArgumentError
from raydl.sources.iterable.torch_worker import TorchWorker, WorkerSpec

LARGEST_STATE = 16_384  # In characters. A larger one holds rows, and is not worth saving.

_RowValues = tuple[tuple[tree.Path, bytes], ...]


def divides_among_workers(pickled: bytes, workers: int) -> bool:
    """Returns whether workers get different parts of the rows.

    Different rows are no proof. A dataset that only seeds by its worker's ID has those too, and
    would come once from each worker.
    """
    first = TorchWorker(pickled, WorkerSpec(number=0, workers=workers))
    second = TorchWorker(pickled, WorkerSpec(number=1, workers=workers))
    are_alike = _are_equal(first.next_block(), second.next_block())
    return {"id", "num_workers"} <= first.info.asked and not are_alike


def resumes_exactly(pickled: bytes) -> bool:
    """Returns whether a copy that loads the dataset's own state goes on with the same rows.

    Some do not: Hugging Face's state leaves out the rows in a shuffle buffer.
    """

    def second_blocks_agree() -> bool:
        worker = TorchWorker(pickled, WorkerSpec())
        worker.next_block()
        text = worker.state_as_json()
        if text is None or len(text) > LARGEST_STATE:
            return False
        restored = TorchWorker(pickled, WorkerSpec(), block=1, state=json.loads(text))
        return _are_equal(worker.next_block(), restored.next_block())

    return attempt(second_blocks_agree) is True


class RepeatWatch:
    """Follows the second worker of a dataset that the user has called sharded.

    It raises an error if the dataset ignores its worker's ID, or once this worker has given all of
    the first worker's first rows too.
    """

    def __init__(self, source: str, first_workers_block: list[Row]) -> None:
        self._source = source
        self._has_begun = False
        self._unseen = set(map(_values, first_workers_block)) - {None}
        if 2 * len(self._unseen) <= len(first_workers_block):
            self._unseen.clear()  # Rows that are so alike would recur in any part of the data.

    def see(self, block: list[Row], asked: set[str]) -> None:
        if not self._has_begun and "id" not in asked:
            raise self._error("it does not look at get_worker_info().id")
        self._has_begun = True
        if not self._unseen:
            return
        self._unseen.difference_update(map(_values, block))
        if not self._unseen:
            raise self._error("its second worker gives the rows of its first")
        if "num_workers" in asked:  # It passes the trial too, so further rows need no look.
            self._unseen.clear()

    def _error(self, evidence: str) -> ArgumentError:
        return ArgumentError(
            f"{self._source} has sharded=True, but {evidence}, so rows would come once from each "
            "lane. Set sharded=False, or divide the rows by the worker's id and num_workers."
        )


def _are_equal(first: list[Row], second: list[Row]) -> bool:
    first_values = list(map(_values, first))
    return None not in first_values and first_values == list(map(_values, second))


def _values(row: Row) -> _RowValues | None:
    """Returns a row in a form that can be compared, or `None` if it cannot be pickled."""
    values = []
    for path, value in tree.leaves(row):
        if is_tensor(value):  # Its pickle holds its address.
            value = value.tolist()
        pickled = attempt(_pickle_without_memo, value)
        if isinstance(pickled, Failure):
            return None
        values.append((path, pickled))
    return tuple(values)


def _pickle_without_memo(value: object) -> bytes:
    """The memo depends on which equal parts are one object."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()
