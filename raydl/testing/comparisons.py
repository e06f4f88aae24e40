"""The comparisons that `check` makes, and what each says when it fails."""

import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError, RaydlWarning, describe
from raydl.loader import Loader
from raydl.order.plan import Plan
from raydl.order.position import Position
from raydl.runtime.spec import ShardSpec
from raydl.sources.iterable.source import IterableData
from raydl.streams.base import StreamData
from raydl.testing import values
from raydl.testing.job import WHOLE_BATCH, Job, Step

_FEWEST_STEPS = 8
_FEWEST_ROWS = 256  # An iterable dataset's own state is first used after 64.
_WORLDS = (2, 3)

_UNSEEDED = (
    "randomness that raydl cannot seed, such as np.random.default_rng() without a seed, or the "
    "clock, or a global variable that changes. Draw from `rng` or from the global generators"
)
_UNSTABLE_CONSTRUCTOR = (
    "a constructor that differs from call to call, as with an unseeded shuffle or the order of a "
    "set or of os.listdir. Seed it or sort it"
)
_IMPURE_SAMPLER = (
    "a sampler that keeps state between calls. Compute each batch from `epoch` and `step` alone"
)
_HIDDEN_STATE = (
    "a source, function or transform that keeps state between calls, such as a counter or a "
    "buffer, or that looks at the other rows of its call. Compute each row from its input alone"
)
_WRONG_STATE_DICT = (
    "a dataset whose state_dict() leaves something out, which Iterable(stateful=False) avoids by "
    f"replaying. Or else {_HIDDEN_STATE}"
)
_IMPURE_COLLATION = (
    "a collate function or collator that keeps state between calls, or that draws from a "
    "generator without a seed"
)


def check(
    loader: Loader[object] | Callable[[], Loader[object]],
    *,
    steps: int | None = None,
    worlds: Sequence[int] | None = None,
    readers: Sequence[int] = (3,),
    resume_at: Iterable[int] | None = None,
) -> None:
    """Checks that a loader gives the same global batches however it is run.

    It compares the batches of one rank with one reader, in order and byte for byte, with those of
    a second run, of more readers, of more ranks, and of runs that resume from a state in JSON. All
    of them run in this process, on the CPU, each rank and reader on a fresh copy of your objects.
    The loader stays as it was. The variables of an imported module are not copied.

    Args:
        loader: A loader, which is checked from its current position. A function that builds one
            also shows whether your constructors give the same data in every job.
        steps: How many steps to compare, across epochs. By default 8, or enough for 256 rows.
        worlds: Numbers of ranks. By default 2 and 3, where the batch is large enough.
        readers: Numbers of readers.
        resume_at: The numbers of steps after which to resume, by turns on one rank and on each of
            `worlds`. By default a few, with the end of the first epoch if it is reached.

    Raises:
        AssertionError: It names the comparison, the first value that differs and the likely cause.

    Example:
        loader = raydl.Loader(photos, global_batch_size=32, transform=T.Select(["label"]))
        raydl.testing.check(loader)
    """
    first = _built(loader)
    batch_size = first.batch_size
    if steps is None:
        steps = max(_FEWEST_STEPS, -(-_FEWEST_ROWS // batch_size))
    steps = arguments.integer("steps", steps, 1)
    if worlds is None:
        worlds = [world for world in _WORLDS if world <= batch_size]
    worlds = _counts("worlds", worlds, most=batch_size, limit="global_batch_size")
    readers = _counts("readers", readers)
    if resume_at is not None:
        resume_at = sorted(set(_counts("resume_at", resume_at, steps - 1, "steps - 1")))

    spec = _spec_of(first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RaydlWarning)  # They would be about these small worlds.
        start = _current_state(first)
        has_own_states = _saves_own_states(spec)
        job = Job(spec)
        samples = _Reference(job, steps, start, compares_states=not has_own_states)
        samples.compare(_Comparison("A second run", _UNSEEDED))
        if spec.order.has_indices:
            _compare_sampler(job, [step.at for step in samples.steps])
        if first is not loader:
            rebuilt = Job(_spec_of(_built(loader)))
            samples.compare(_Comparison("A loader built again", _UNSTABLE_CONSTRUCTOR), rebuilt)
        samples.compare_readers(readers, _HIDDEN_STATE)
        samples.compare_worlds(worlds, _HIDDEN_STATE)
        cause = _WRONG_STATE_DICT if has_own_states else _HIDDEN_STATE
        samples.compare_resumes([1, *worlds], resume_at, cause)

        if job.has_own_collation:  # It may depend on the slice, so only one rank is compared.
            batches = _Reference(Job(spec, collates=True), steps, start, compares_states=False)
            batches.compare(_Comparison("A second run", _IMPURE_COLLATION))
            batches.compare_readers(readers, _IMPURE_COLLATION)
            batches.compare_resumes(worlds=[1], stops=None, cause=_IMPURE_COLLATION)


class _Comparison(NamedTuple):
    """A way to run the job, and the likely cause if its batches differ."""

    name: str
    cause: str
    world: int = 1
    readers: int = 1
    skipped: int = 0  # The steps before `state`.
    state: str | None = None

    def failure(self, problem: str) -> AssertionError:
        return AssertionError(f"{self.name} {problem}.\nThe likely cause is {self.cause}.")


class _Reference:
    """The steps that one rank gets from one reader, with which other runs are compared."""

    def __init__(self, job: Job, steps: int, start: str | None, compares_states: bool) -> None:
        self.steps = job.run(steps, start)
        self._job = job
        self._start = start
        self._compares_states = compares_states
        if not self.steps:
            raise ArgumentError("The loader has no batch to check.")

    def compare_readers(self, counts: list[int], cause: str) -> None:
        for count in counts:
            self.compare(_Comparison(f"A run with {count} readers", cause, readers=count))

    def compare_worlds(self, worlds: list[int], cause: str) -> None:
        for world in worlds:
            self.compare(_Comparison(f"A run on {world} ranks", cause, world=world))

    def compare(self, comparison: _Comparison, job: Job | None = None) -> list[Step]:
        """Makes the run, and returns its steps if they are the reference's."""
        expected = self.steps[comparison.skipped :]
        state = comparison.state or self._start
        try:
            found = (job or self._job).run(
                len(expected), state, comparison.world, comparison.readers
            )
        except Exception as error:
            problem = f"fails, though the first run did not: {describe(error).rstrip('.')}"
            raise comparison.failure(problem) from error
        for ours, theirs in itertools.zip_longest(expected, found):
            if detail := self._difference(ours, theirs):
                where = f"epoch {ours.at.epoch}, step {ours.at.step}"
                raise comparison.failure(f"differs from the first run at {where}{detail}")
        return found

    def compare_resumes(self, worlds: list[int], stops: list[int] | None, cause: str) -> None:
        """Each resume loads what the run before it saved, as in a job that restarts often."""
        if stops is None:
            stops = self._default_stops()
        saved = [step.states[0] for step in self.steps]
        for skipped, world in zip(stops, itertools.cycle(worlds)):
            if skipped >= len(self.steps):
                break
            ranks = "1 rank" if world == 1 else f"{world} ranks"
            name = f"A run that resumes on {ranks} after {skipped} of the steps"
            resume = _Comparison(name, cause, world, skipped=skipped, state=saved[skipped - 1])
            saved[skipped:] = [step.states[-1] for step in self.compare(resume)]

    def _default_stops(self) -> list[int]:
        count = len(self.steps)
        stops = {1, count // 2, count * 3 // 4, count - 1}
        first_epoch = self.steps[0].at.epoch
        steps_in_it = sum(step.at.epoch == first_epoch for step in self.steps)
        stops |= {steps_in_it - 1, steps_in_it}
        return sorted(stop for stop in stops if 0 < stop < count)

    def _difference(self, expected: Step, found: Step | None) -> str | None:
        if found is None:
            return ": it has ended before"
        if found.at != expected.at:
            return f": it gives epoch {found.at.epoch}, step {found.at.step} there"
        for position in sorted(expected.rows.keys() | found.rows.keys()):
            ours = expected.rows.get(position, {})
            theirs = found.rows.get(position, {})
            if difference := values.first_difference(ours, theirs):
                row = "" if position == WHOLE_BATCH else f", position {position}"
                return f"{row}, field {_described(difference)}"
        if not self._compares_states:
            return None
        for state in set(found.states) - set(expected.states):
            ours = values.record(json.loads(expected.states[0]))
            theirs = values.record(json.loads(state))
            if difference := values.first_difference(ours, theirs):
                return f", in the saved state's {_described(difference)}"
        return None


def _described(difference: values.Difference) -> str:
    return f"{difference.field!r}: it has {difference.found} instead of {difference.expected}"


def _compare_sampler(job: Job, positions: list[Position]) -> None:
    """Asks a fresh sampler for the steps in reverse.

    A short run would not show its state, since every rank plans many steps at once and in order.
    """
    forwards = _planned(job, positions)
    backwards = _planned(job, positions[::-1])
    comparison = _Comparison("A sampler that is asked for its steps in reverse", _IMPURE_SAMPLER)
    for at in positions:
        ours = values.record({"indices": forwards[at]})
        theirs = values.record({"indices": backwards[at]})
        if difference := values.first_difference(ours, theirs):
            where = f"epoch {at.epoch}, step {at.step}"
            raise comparison.failure(f"differs at {where}, in {_described(difference)}")


def _planned(job: Job, positions: list[Position]) -> dict[Position, np.ndarray | None]:
    sampling = job.spec.copy_with_classes().order.sampling()
    planned: dict[Position, np.ndarray | None] = {}
    for at in positions:
        try:
            planned[at] = Plan(sampling, at.epoch, drop=False)[at.step]
        except IndexError:  # An epoch that was rebatched may have a step more than its sampler.
            planned[at] = None
    return planned


def _built(loader: object) -> Loader[object]:
    built = loader() if callable(loader) else loader
    if not isinstance(built, Loader):
        raise ArgumentTypeError(
            f"check needs a raydl.Loader or a function that returns one, not {built!r}."
        )
    return built


def _spec_of(loader: Loader[object]) -> ShardSpec:
    return loader._unsplit_spec()  # noqa: SLF001


def _current_state(loader: Loader[object]) -> str | None:
    """Returns `None` at the very start, where a job loads no state."""
    state = loader.state_dict()
    return json.dumps(state) if state["epoch"] or state["step"] else None


def _saves_own_states(spec: ShardSpec) -> bool:
    """A dataset's own state may differ between runs that stand at the same row."""
    data = spec.order.data
    if not isinstance(data, StreamData):
        return False
    sources = [stream for _, stream in data.named_streams()]
    return any(isinstance(source, IterableData) and source.is_stateful for source in sources)


def _counts(name: str, given: object, most: int | None = None, limit: str = "") -> list[int]:
    if not isinstance(given, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of integers, not {given!r}.")
    counts = [arguments.integer(f"Each of {name}", count, 1) for count in given]
    if most is not None and max(counts, default=0) > most:
        raise ArgumentError(f"{name} has {max(counts)}, but {limit} is only {most}.")
    return counts
