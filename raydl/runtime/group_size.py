"""Decides how many steps to ask for in one call.

A call to a process costs about a millisecond, which is more than a small batch does. So cheap
consecutive steps travel together, as a group.
"""

from raydl.core import tree
from raydl.order.position import Position
from raydl.runtime.pools.base import Pool
from raydl.runtime.reader import Reply

_SECONDS_A_CALL = 0.05  # For each reader that has a piece of the steps.
_MOST_SECONDS_A_CALL = 0.25  # Plain columns get this many, since picking them has more fixed costs.
_BYTES_A_CALL = 24 << 20
_STEPS_A_CALL = 128
_PLAIN_STEPS_A_CALL = 2048  # These become batches only as they are delivered.
_STEPS_IN_ANY_WINDOW = 16  # So many may travel together, however small the shuffle's window.


class GroupSize:
    """Follows the time and the bytes that the latest replies took."""

    def __init__(self, pool: Pool, window_steps: int | None) -> None:
        self.steps = 1
        self.bytes_a_field = 0.0  # In one step, on average.
        self._is_in_this_process = not pool.works_ahead
        self._readers_a_step = max(len(pool.cuts) - 1, 1)
        self._single_until = Position(0, 0)
        self._most_steps = _PLAIN_STEPS_A_CALL
        if window_steps and self._is_in_this_process:
            # A group holds all its chunks at once, here in the caller's memory.
            self._most_steps = min(max(window_steps // 2, _STEPS_IN_ANY_WINDOW), self._most_steps)

    def go_singly_until(self, position: Position) -> None:
        self.steps = 1
        self._single_until = position

    def adapt(self, reply: Reply, first_step: Position, is_plain: bool) -> None:
        # In this process a call is free, and only plain columns are quicker in groups.
        if first_step < self._single_until or (self._is_in_this_process and reply.is_cut):
            self.steps = 1
            return
        if reply.rows is None or not reply.parts:
            return
        steps = len(reply.rows.steps)
        seconds_a_step = max(reply.seconds / steps, 1e-6)
        fields = reply.parts[0].fields
        bytes_a_step: float = max(reply.parts[0].approximate_bytes(), 1)
        seconds_a_call = _MOST_SECONDS_A_CALL
        if reply.is_cut:
            seconds_a_call = min(_SECONDS_A_CALL * self._readers_a_step, _MOST_SECONDS_A_CALL)
        else:  # The one part holds all the steps.
            bytes_a_step /= steps
        self.bytes_a_field = bytes_a_step / max(len(list(tree.leaves(fields))), 1)
        affordable = min(seconds_a_call / seconds_a_step, _BYTES_A_CALL / bytes_a_step)
        # At most by half or double, since one call may have paid for the chunks of many.
        gradual = min(max(affordable, self.steps / 2), 2 * self.steps)
        most = self._most_steps if is_plain else min(self._most_steps, _STEPS_A_CALL)
        self.steps = int(max(min(gradual, most), 1))
