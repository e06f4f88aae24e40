"""The sampler that plays videos and other sequences frame by frame."""

from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.data.base import IndexedData
from raydl.errors import ArgumentError
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.base import BuiltInSampler, check_covers, positive_sizes
from raydl.samplers.sequence_schedule import OnePass, Player


class Sequences(BuiltInSampler):
    """Each batch position plays one sequence frame by frame, then another, without end.

    The source holds the sequences one after another. No two positions ever play the same one.
    `batch.first` marks a first frame, and the frames of one playing share their augmentation.

    With `repeat=False`, an epoch plays each sequence exactly once. A position that has none left
    holds fillers, whose `batch.valid` is False. Lengths 3, 1 and 4 on two positions give:

        a0 a1 a2 .  .
        b0 c0 c1 c2 c3

    Example:
        samplers.Sequences([len(frames) for frames in videos])
    """

    _batch_structure = "plays one sequence in each row of the batch"

    def __init__(self, lengths: ArrayLike, shuffle: bool = True, repeat: bool = True) -> None:
        self._lengths = positive_sizes("Sequence", lengths)
        self._shuffle = arguments.flag("shuffle", shuffle)
        self._repeat = arguments.flag("repeat", repeat)
        self._player: Player | None = None
        self._pass: OnePass | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_player": None, "_pass": None}

    def num_steps(self, epoch: Epoch) -> int | None:
        return None if self._repeat else self._one_pass(epoch).steps

    def _parameters(self) -> dict[str, object]:
        repeat = None if self._repeat else False
        return {"lengths": self._lengths, "shuffle": self._shuffle, "repeat": repeat}

    def _schedule(self, data: IndexedData, batch_size: int) -> Schedule:
        schedule = super()._schedule(data, batch_size)
        if not data.traits.is_sequential:
            return schedule
        # With a lane for each position, a video stays with the reader that has its decoder.
        return schedule._replace(lanes=batch_size)

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("The sequences add up to {} frames", int(self._lengths.sum()), size)
        if self._repeat and len(self._lengths) < batch_size:
            raise ArgumentError(
                f"{len(self._lengths)} sequences cannot fill {batch_size} batch positions at once. "
                f"Lower global_batch_size to {len(self._lengths)}, or split long sequences."
            )

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        if not self._repeat:
            one_pass = self._one_pass(epoch)
            return [one_pass.batch(step) for step in range(start, min(stop, one_pass.steps))]
        # Taken out while in use, so that neither Ctrl-C nor another thread meets it half-way.
        player = self._player
        self._player = None
        if player is None or player.epoch != epoch or start < player.step - len(player.recent):
            player = Player(self._lengths, epoch, self._shuffle)
        batches = [player.batch(step) for step in range(start, stop)]
        self._player = player
        return batches

    def _one_pass(self, epoch: Epoch) -> OnePass:
        found = self._pass
        if found is None or found.epoch != epoch:
            found = OnePass(self._lengths, epoch, self._shuffle)
            self._pass = found
        return found
