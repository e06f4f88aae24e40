import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.core.randomness import derive, key
from raydl.errors import ArgumentError
from raydl.order.schedule import Epoch, GlobalBatch
from raydl.samplers.base import BuiltInSampler, check_covers, positive_sizes


class Sequences(BuiltInSampler):
    """Each batch position plays one sequence frame by frame, then another, without end.

    The source holds the sequences one after another. No two positions ever play the same one.
    `batch.first` marks a first frame, and the frames of one playing share their augmentation.

    Example:
        samplers.Sequences([len(frames) for frames in videos])
    """

    _meaning = "plays one sequence in each row of the batch"

    def __init__(self, lengths: ArrayLike, shuffle: bool = True) -> None:
        self._lengths = positive_sizes("Sequence", lengths)
        self._shuffle = arguments.flag("shuffle", shuffle)
        self._player: _Player | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_player": None}

    def num_steps(self, epoch: Epoch) -> None:
        return None

    def _parameters(self) -> dict[str, object]:
        return {"lengths": self._lengths, "shuffle": self._shuffle}

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("The sequences add up to {} frames", int(self._lengths.sum()), size)
        if len(self._lengths) < batch_size:
            raise ArgumentError(
                f"{len(self._lengths)} sequences cannot fill {batch_size} batch positions at once. "
                f"Lower global_batch_size to {len(self._lengths)}, or split long sequences."
            )

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        # Taken out while in use, so that neither Ctrl-C nor another thread meets it half-way.
        player, self._player = self._player, None
        if player is None or player.epoch != epoch or start < player.step - len(player.recent):
            player = _Player(self._lengths, epoch, self._shuffle)
        batches = [player.batch(step) for step in range(start, stop)]
        self._player = player
        return batches


class _Player:
    """Plays an epoch from its start. Skipping ahead costs only the starts of sequences."""

    def __init__(self, lengths: np.ndarray, epoch: Epoch, shuffle: bool) -> None:
        self.epoch = epoch
        self.step = 0
        self.recent: deque[GlobalBatch] = deque(maxlen=4)  # A block looks past its end.
        self._lengths = lengths.tolist()
        self._first_frames = np.cumsum(lengths) - lengths
        self._shuffle = shuffle
        run = key("sequences", epoch.seed, epoch.number)
        self._picks = _random_picks(run) if shuffle else itertools.repeat(-1)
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


def _random_picks(run: int) -> Iterator[int]:
    blocks = (np.arange(start, start + 4096) for start in itertools.count(0, 4096))
    return itertools.chain.from_iterable((derive(run, block) >> 34).tolist() for block in blocks)
