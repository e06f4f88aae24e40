"""Makes the copies of a user's objects that other processes would have, within this process.

State that hides in those objects shows only if each rank and each reader has its own copy.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.order import lane_layout
from raydl.order.base import Request
from raydl.runtime.pools.base import Call, Pool
from raydl.runtime.reader import Reader, Reply
from raydl.runtime.spec import ShardSpec
from raydl.storage import pickling

T = TypeVar("T")

_SHARED_BYTES = 1 << 16  # Copies share a larger array, read-only, as in Ray's object store.
_SLOW_STEP_SECONDS = 60


class Original(Generic[T]):
    """A value as it is now, of which any number of copies can be made."""

    def __init__(self, value: T) -> None:
        self._shared: list[memoryview] = []
        self._pickled = pickling.dumps(value, self._is_small)

    def copy(self) -> T:
        return pickle.loads(self._pickled, buffers=self._shared)

    def copy_with_classes(self) -> T:
        """Also copies the classes that a script or a function defines, with their attributes."""
        return _ClassCopier(io.BytesIO(self._pickled), buffers=self._shared).load()

    def _is_small(self, buffer: pickle.PickleBuffer) -> bool:
        content = buffer.raw()
        if content.nbytes < _SHARED_BYTES:
            return True
        self._shared.append(content.toreadonly())
        return False


class _ClassCopier(pickle.Unpickler):
    """cloudpickle would find the user's own class by its tracker ID, and overwrite its members."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_make_skeleton_class":
            return found

        def make_untracked_class(*given: object) -> type:
            *definition, _tracker_id, extra = given
            return found(*definition, None, extra)

        return make_untracked_class


class CopiesPool(Pool):
    """Readers in this process. They share a shard's work as reader processes would."""

    works_ahead = True  # So that a change to the shard's objects is sent to them.

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__()
        self.count = spec.readers.per_shard or 1
        part = spec.rank.part
        if part.lanes:
            positions = part.positions(part.batch_size)
            cuts = lane_layout.divide(positions, part.batch_size, part.lanes, self.count)
            self.count = len(cuts) - 1
            if self.count > 1:
                self.cuts = cuts
        self.config = spec.reader_config(1, "piece" if self.cuts else "whole")
        self._groups_steps = spec.readers.per_shard != 1
        pipeline = Original(spec.pipeline)
        self._readers = [
            Reader(pipeline.copy(), self.config, BufferPool(IDLE_BUFFERS))
            for _ in range(self.count)
        ]

    def send(self, reader: int, request: Request) -> Call:
        return Call(reader, request)

    def receive(self, call: Call, describe: Callable[[], str]) -> Reply:
        reply = self._readers[call.reader].read(call.request)
        # This time decides how many steps a call has, and a check must not depend on the clock.
        reply.seconds = 0 if self._groups_steps else _SLOW_STEP_SECONDS
        return reply

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
