"""Which sequence each position of a batch plays at each step."""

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
_LONGEST_FOR_NATIVE = 1 << 22  # It keeps a queue for each step of the longest sequence.


class OnePass:
    """Each sequence once. A position that comes free takes the next, until none is left."""

    def __init__(self, lengths: np.ndarray, epoch: Epoch, shuffle: bool) -> None:
        self.epoch, order = epoch, np.arange(len(lengths))
        if shuffle:
            order = permute(order, len(order), key("one pass", epoch.seed, epoch.number))
        free = [(0, position) for position in range(epoch.batch_size)]
        starts = []
        for length in lengths[order].tolist():
            step, position = free[0]
            starts.append(heapq.heapreplace(free, (step + length, position)))
        self.steps = max(free)[0]
        began, positions = np.array(starts).T
        by_position = np.argsort(positions, kind="stable")
        self._marks = (positions * self.steps + began)[by_position]
        self._began, order = began[by_position], order[by_position]
        self._lengths, self._first_frames = lengths[order], (np.cumsum(lengths) - lengths)[order]

    def batch(self, step: int) -> GlobalBatch:
        """An idle position repeats its last frame, which its reader still holds."""
        marks = np.arange(self.epoch.batch_size) * self.steps + step
        own = np.searchsorted(self._marks, marks, "right") - 1
        played = marks - self._marks[own]
        indices = self._first_frames[own] + np.minimum(played, self._lengths[own] - 1)
        return GlobalBatch(indices, np.where(played < self._lengths[own], self._began[own], IDLE))


class Player:
    """Plays an epoch from its start. Skipping ahead costs only the starts of sequences."""

    def __init__(self, lengths: np.ndarray, epoch: Epoch, shuffle: bool) -> None:
        self.epoch = epoch
        self.step = 0
        self.recent: deque[GlobalBatch] = deque(maxlen=4)  # A block looks past its end.
        self._lengths = lengths.tolist()
        self._first_frames = np.cumsum(lengths) - lengths
        self._shuffle = shuffle
        self._key = key("sequences", epoch.seed, epoch.number)
        self._picks = self._picks_from(0)
        # Idle sequences that this pass has yet to play, and those that wait for the next pass.
        self._unplayed = list(reversed(range(len(lengths))))
        self._played: list[int] = []
        self._pass = 0
        self._chosen_in = [0] * epoch.batch_size
        self._playing = [-1] * epoch.batch_size
        self._began = [0] * epoch.batch_size
        self._free_at = defaultdict(list, {0: list(range(epoch.batch_size))})

    def batch(self, step: int) -> GlobalBatch:
        if step < self.step:
            return self.recent[step - self.step]
        if step > self.step:
            self.recent.clear()
        is_far = step - self.step > (step + len(self._lengths)) / _NATIVE_SPEED_UP + 1
        if is_far and native.IS_BUILT and max(self._lengths) <= _LONGEST_FOR_NATIVE:
            self._jump_to(step)
        changed = self._play_through(step)
        if self.recent:
            before = self.recent[-1]
            assert before.began is not None
            indices, began = before.indices + 1, before.began.copy()
            indices[changed] = self._first_frames[[self._playing[each] for each in changed]]
            began[changed] = step
        else:
            began = np.array(self._began)
            indices = self._first_frames[self._playing] + step - began
        self.recent.append(GlobalBatch(indices, began))
        return self.recent[-1]

    def _jump_to(self, step: int) -> None:
        from raydl._native import play_sequences

        state = play_sequences(self._lengths, self.epoch.batch_size, self._key, self._shuffle, step)
        self._unplayed, self._played, self._pass = state.unplayed, state.played, state.pass_number
        self._playing, self._began, self._chosen_in = state.playing, state.began, state.chosen_in
        self._free_at = defaultdict(list)
        for position in np.argsort(state.turn).tolist():
            end = self._began[position] + self._lengths[self._playing[position]]
            self._free_at[end].append(position)
        self.step, self._picks = step, self._picks_from(max(state.turn) + 1)

    def _play_through(self, last: int) -> list[int]:
        """Returns the positions that begin a sequence at the last step."""
        unplayed, played, this_pass = self._unplayed, self._played, self._pass
        playing, began, chosen_in = self._playing, self._began, self._chosen_in
        free_at = self._free_at
        lengths, picks, shuffle = self._lengths, self._picks, self._shuffle
        for step in range(self.step, last + 1):
            free = free_at.pop(step, [])
            for position, pick in zip(free, picks, strict=False):
                ended = chosen = playing[position]
                if not unplayed:
                    unplayed, played, this_pass = played[::-1], [], this_pass + 1
                if unplayed:  # Otherwise there are only as many sequences as positions.
                    place = pick % len(unplayed)
                    chosen, unplayed[place] = unplayed[place], unplayed[-1]
                    unplayed.pop()
                    # One that ran on from the pass before has its turn in this pass, too.
                    if chosen_in[position] < this_pass and shuffle:
                        unplayed.append(ended)
                    elif step:
                        played.append(ended)
                playing[position], began[position], chosen_in[position] = chosen, step, this_pass
                free_at[step + lengths[chosen]].append(position)
        self._unplayed, self._played, self._pass = unplayed, played, this_pass
        self.step = last + 1
        return free

    def _picks_from(self, turn: int) -> Iterator[int]:
        if not self._shuffle:
            return itertools.repeat(-1)
        blocks = (np.arange(start, start + 4096) for start in itertools.count(turn, 4096))
        picks = ((derive(self._key, block) >> 34).tolist() for block in blocks)
        return itertools.chain.from_iterable(picks)
