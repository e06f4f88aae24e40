"""Decoding alone, which no loader with the same decoder can outrun. They deliver nothing.

raydl's private modules are imported late, so that `regression` can run beside any release.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import CORES
from benchmarks.image_peers import Epoch, Work
from benchmarks.kernels import cropped_files, rendered


def dali(work: Work) -> Epoch:
    """Of each random crop's region, or for validation of the whole image."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=work.batch_size, num_threads=CORES, device_id=None)
    with pipeline:
        jpegs, _ = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        decode = fn.decoders.image if work.validation else fn.decoders.image_random_crop
        pipeline.set_outputs(decode(jpegs))
    pipeline.build()
    return lambda: (pipeline.run()[0] for _ in range(len(work.paths) // work.batch_size))


def native(work: Work) -> Epoch:
    """Of each crop's region, in a thread a core, from files that are already in memory."""
    from raydl.imaging.backends.native import NativeBackend

    batches = cropped_files(work.first(32).paths, work.batch_size, centred=work.validation)
    own = threading.local()

    def start() -> None:
        own.backend = NativeBackend()

    def decode(pictures: list) -> range:
        return range(rendered(own.backend, pictures))

    def epoch() -> Iterator[range]:
        with ThreadPoolExecutor(CORES, initializer=start) as threads:
            calls = (threads.submit(decode, batch) for batch in itertools.cycle(batches))
            ahead = deque(itertools.islice(calls, 2 * CORES))
            for call in calls:
                ahead.append(call)
                yield ahead.popleft().result()

    return epoch
