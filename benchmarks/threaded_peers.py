"""SPDL, Grain and torchdata's nodes, each running torchvision's kernels in a thread a core.

The kernels release the GIL, so threads cost less than processes. A task is a whole batch.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.data import BatchSampler, RandomSampler
from torchvision.io import decode_image

from benchmarks.harness import CORES
from benchmarks.image_peers import Epoch, Work


def spdl(work: Work) -> Epoch:
    """SPDL's own decoder needs FFmpeg, and is slower on JPEGs than torchvision's."""
    from spdl.pipeline import PipelineBuilder

    def batches() -> Iterator[torch.Tensor]:
        builder = PipelineBuilder().add_source(_sampler(work))
        builder = builder.pipe(_batch_loader(work), concurrency=CORES).add_sink(CORES)
        pipeline = builder.build(num_threads=CORES, max_failures=0)
        with pipeline.auto_stop():
            yield from (images for images, _ in pipeline)

    return work.epoch(batches)


def grain(work: Work) -> Epoch:
    from grain import MapDataset, ReadOptions

    indices = MapDataset.range(len(work.paths)).shuffle(seed=0).batch(work.batch_size)
    threads = ReadOptions(num_threads=CORES, prefetch_buffer_size=2 * CORES)
    dataset = indices.map(_batch_loader(work)).to_iter_dataset(threads)
    return work.epoch(lambda: (images for images, _ in dataset))


def torchdata(work: Work) -> Epoch:
    from torchdata import nodes

    indices = nodes.SamplerWrapper(_sampler(work))
    loader = nodes.Loader(nodes.ParallelMapper(indices, _batch_loader(work), CORES, in_order=False))
    return work.epoch(lambda: (images for images, _ in loader))


def _sampler(work: Work) -> BatchSampler:
    return BatchSampler(RandomSampler(work.paths), work.batch_size, drop_last=False)


def _batch_loader(work: Work) -> Callable[[Sequence[int]], tuple[torch.Tensor, torch.Tensor]]:
    transform = work.transform()

    def load(indices: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        images = [transform(decode_image(work.paths[index], "RGB")) for index in indices]
        return torch.stack(images), torch.tensor([work.labels[index] for index in indices])

    return load
