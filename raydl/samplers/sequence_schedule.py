"""Works out which sequence each position of the batch plays at each step, for `Sequences`."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.imaging import native
from raydl.order.schedule import IDLE, Epoch, GlobalBatch

_NATIVE_SPEED_UP = 30
_LONGEST_FOR_NATIVE = 1 << 22  # The kernel keeps a queue for each step of the longest sequence.
_RECENT_STEPS_KEPT = 4  # Planning looks a little past each page, and then asks for those again.
_PICKS_AT_ONCE = 4096


class OnePass:
    """Plays each sequence once. A position that comes free takes the next, until none is left."""

    def __init__(self, lengths: np.ndarray, epoch: Epoch, shuffle: bool) -> None:
        self.epoch = epoch
        order = np.arange(len(lengths))
        if shuffle:
            order = permute(order, len(order), key("one pass", epoch.seed, epoch.number))

        free = [(0, position) for position in range(epoch.batch_size)]  # A heap, by step.
        starts = []
        for length in lengths[order].tolist():
            step, position = free[0]
            starts.append((step, position))
            heapq.heapreplace(free, (step + length, position))
        self.steps, _ = max(free)

        # With the positions' timelines laid end to end, one search finds a whole batch.
        began, positions = np.array(starts).T
        by_position = np.argsort(positions, kind="stable")
        sequences = order[by_position]
        self._began = began[by_position]
        self._start_times = positions[by_position] * self.steps + self._began
        self._lengths = lengths[sequences]
        self._first_frames = _first_frames(lengths)[sequences]

    def batch(self, step: int) -> GlobalBatch:
        """An idle position repeats its last frame, which its reader still holds."""
        times = np.arange(self.epoch.batch_size) * self.steps + step
        latest = np.searchsorted(self._start_times, times, side="right") - 1
        frames = times - self._start_times[latest]
        lengths = self._lengths[latest]
        indices = self._first_frames[latest] + np.minimum(frames, lengths - 1)
        return GlobalBatch(indices, began=np.where(frames < lengths, self._began[latest], IDLE))


class Player:
    """Plays an endless epoch from its start. Skipping ahead costs only the starts of sequences.

    Time is divided into passes, in each of which every sequence has one turn. `play_sequences`
    in csrc/sequences.h makes the same choices, for long skips.

    Attributes:
        step: The next step to play.
        recent: The batches of the steps just before it.
    """

    def __init__(self, lengths: np.ndarray, epoch: Epoch, shuffle: bool) -> None:
        self.epoch = epoch
        self.step = 0
        self.recent: deque[GlobalBatch] = deque(maxlen=_RECENT_STEPS_KEPT)
        self._lengths = lengths.tolist()
        self._first_frames = _first_frames(lengths)
        self._shuffle = shuffle
        self._key = key("sequences", epoch.seed, epoch.number)
        self._picks = self._picks_from(turn=0)
        self._pass = 0

        # The sequences that no position is playing:
        self._unplayed = list(reversed(range(len(lengths))))  # They have a turn left in this pass.
        self._played: list[int] = []  # They wait for the next pass.

        # For each position: its sequence, and the step and the pass in which that began.
        self._playing = [-1] * epoch.batch_size
        self._began = [0] * epoch.batch_size
        self._chosen_in = [0] * epoch.batch_size
        self._free_at = defaultdict(list, {0: list(range(epoch.batch_size))})  # Positions by step.

    def batch(self, step: int) -> GlobalBatch:
        """Returns a recent batch, or plays on to a later one."""
        if step < self.step:
            return self.recent[step - self.step]
        if step > self.step:
            self.recent.clear()
        if self._is_quicker_natively(step):
            self._jump_to(step)
        restarted = self._play_through(step)

        if self.recent:  # Most positions only move on by a frame.
            before = self.recent[-1]
            assert before.began is not None
            indices = before.indices + 1
            indices[restarted] = self._first_frames[[self._playing[each] for each in restarted]]
            began = before.began.copy()
            began[restarted] = step
        else:
            began = np.array(self._began)
            indices = self._first_frames[self._playing] + step - began
        self.recent.append(GlobalBatch(indices, began))
        return self.recent[-1]

    def _is_quicker_natively(self, step: int) -> bool:
        """The kernel is much quicker, but always starts from step 0."""
        native_cost = (step + len(self._lengths)) / _NATIVE_SPEED_UP + 1
        is_far = step - self.step > native_cost
        return is_far and native.IS_BUILT and max(self._lengths) <= _LONGEST_FOR_NATIVE

    def _jump_to(self, step: int) -> None:
        from raydl._native import play_sequences

        state = play_sequences(self._lengths, self.epoch.batch_size, self._key, self._shuffle, step)
        self.step = step
        self._picks = self._picks_from(turn=max(state.turn) + 1)
        self._pass = state.pass_number
        self._unplayed = state.unplayed
        self._played = state.played
        self._playing = state.playing
        self._began = state.began
        self._chosen_in = state.chosen_in
        self._free_at = defaultdict(list)
        for position in np.argsort(state.turn).tolist():  # In the order in which they chose.
            end = self._began[position] + self._lengths[self._playing[position]]
            self._free_at[end].append(position)

    def _play_through(self, last_step: int) -> list[int]:
        """Plays up to and including a step, and returns the positions that begin anew there."""
        # This loop runs for every sequence that starts, and local names are quicker.
        playing = self._playing
        began = self._began
        chosen_in = self._chosen_in
        free_at = self._free_at
        lengths = self._lengths
        for step in range(self.step, last_step + 1):
            free = free_at.pop(step, [])
            for position, pick in zip(free, self._picks, strict=False):
                unplayed = self._unplayed or self._begin_pass()
                ended = playing[position]
                chosen = ended  # It stays so if there are only as many sequences as positions.
                if unplayed:
                    place = pick % len(unplayed)
                    chosen = unplayed[place]
                    unplayed[place] = unplayed[-1]
                    unplayed.pop()
                    # One that ran on from the pass before has its turn in this pass, too.
                    if chosen_in[position] < self._pass and self._shuffle:
                        unplayed.append(ended)
                    elif step > 0:
                        self._played.append(ended)
                playing[position] = chosen
                began[position] = step
                chosen_in[position] = self._pass
                free_at[step + lengths[chosen]].append(position)
        self.step = last_step + 1
        return free

    def _begin_pass(self) -> list[int]:
        """Gives the played sequences another turn, and returns them."""
        self._unplayed = self._played[::-1]
        self._played = []
        self._pass += 1
        return self._unplayed

    def _picks_from(self, turn: int) -> Iterator[int]:
        """Returns a number for each choice from this one on, which picks among the unplayed."""
        if not self._shuffle:
            return itertools.repeat(-1)  # Always the last.

        def picks_at(first: int) -> list[int]:
            turns = np.arange(first, first + _PICKS_AT_ONCE)
            return (derive(self._key, turns) >> 34).tolist()

        return itertools.chain.from_iterable(map(picks_at, itertools.count(turn, _PICKS_AT_ONCE)))


def _first_frames(lengths: np.ndarray) -> np.ndarray:
    """Returns the index in the source at which each sequence begins."""
    return np.cumsum(lengths) - lengths
