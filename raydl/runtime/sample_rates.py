"""Without `sample_rate`, all sounds of a field must have the rate of the source's first one.

It is looked up before any batch is read, so that the same samples are refused whichever rank,
reader or batch they fall to.
"""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np

from raydl.core.columns import Columns
from raydl.core.randomness import derive
from raydl.data.base import Data, IndexedData
from raydl.errors import RaydlError
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.streams.base import StreamData
from raydl.transforms.decode_audio import keeps_a_rate
from raydl.transforms.internal.chain import Chain, render_on_the_cpu

_MOST_TRIED = 64


def learn(chain: Chain, data: Data, lazy_fields: Collection[str]) -> None:
    """Fills `chain.sample_rates` from the first good sample, if this process can read one."""
    if not chain.lacks_sample_rates:
        return
    places = [place for place, each in enumerate(chain.transforms) if keeps_a_rate(each)]
    head = chain.transforms[: places[-1] + 1]
    context = ReadContext(retries=RetryPolicy(0))
    context.lazy_fields = lazy_fields
    # What goes wrong here is reported when the sample's turn comes.
    with contextlib.closing(context), contextlib.suppress(RaydlError, OSError):
        for sample in _first_samples(data, context):
            trial = Chain(head)  # A new one, since a bad sample may have left its rates behind.
            result = trial.run(sample, np.zeros(1, np.uint64), render_on_the_cpu)
            if not result.failures():
                chain.sample_rates.update(trial.sample_rates)
                return


def learn_in_streams(data: Data) -> None:
    """Does the same for the transforms among a stream's preprocess functions."""
    for inner in data.inner_sources():
        learn_in_streams(inner)
    if isinstance(data, StreamData) and data.lacks_sample_rates():
        with contextlib.suppress(OSError):
            data.first_rows()  # Their chains keep the first rates that they meet.


def _first_samples(data: Data, context: ReadContext) -> Iterator[Columns]:
    if isinstance(data, IndexedData):
        for index in range(min(len(data), _MOST_TRIED)):
            indices = np.array([index])
            yield data.read(indices, derive(0, indices), context)
    elif isinstance(data, StreamData) and (first := data.first_rows()) is not None:
        for row in range(min(len(first), _MOST_TRIED)):
            yield first[row : row + 1]
