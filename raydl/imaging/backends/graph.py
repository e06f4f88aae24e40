"""The all-DALI path: one graph from file to finished image, with per-sample values fed to it."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import fn

from raydl.core.timing import timed
from raydl.imaging.backends import dali
from raydl.imaging.backends.base import Backend, Job
from raydl.imaging.backends.graph_nodes import Node, describe_frame, describe_pass
from raydl.imaging.picture import MASK, MASKS, Pixels
from raydl.imaging.renderer import cpu_backend


class GraphBackend(Backend):
    """With a GPU's number it uses the mixed decoder and GPU operators. Without one, it runs
    on DALI's CPU operators, as a user's `T.Dali` step does in a CPU reader."""

    name = "graph"

    def __init__(self, gpu: int | None = None, threads: int = 1) -> None:
        super().__init__()
        self._gpu, self._threads = gpu, threads
        self._backend = "cpu" if gpu is None else "gpu"
        self._pipelines: dict[Hashable, dali.FedPipeline] = {}
        self._cpu = cpu_backend()

    def _signature(self, job: Job) -> Hashable:
        if self._needs_the_cpu(job):
            return job.jpeg is not None, job.mode, job.custom and id(job.custom.define)
        origin = job.origin
        pixel_type = (origin.dtype, origin.shape[2]) if isinstance(origin, np.ndarray) else None
        shapes = tuple((node.build, node.fixed, tuple(node.fed)) for node in _nodes(job))
        return job.jpeg is not None, job.mode, pixel_type, shapes

    def run(self, jobs: list[Job]) -> list[Pixels]:
        if self._needs_the_cpu(jobs[0]):
            return self._cpu.run([job._replace(slot=None) for job in jobs])
        output = self._output(jobs).as_cpu()
        return [Pixels(np.array(output[number])) for number in range(len(jobs))]

    def _needs_the_cpu(self, job: Job) -> bool:
        """Masks come in dtypes that DALI cannot resample, and it lacks some operations."""
        is_described = all(type(op) in describe_pass.registry for op in job.passes)
        is_deep = job.origin.dtype == "uint16" and job.mode != ""
        return job.mode in (MASK, MASKS) or is_deep or not is_described

    def _output(self, jobs: list[Job]) -> Any:
        signature = self._signature(jobs[0])
        nodes = [_nodes(job) for job in jobs]
        jpegs = [jpeg for job in jobs if (jpeg := job.jpeg) is not None]
        if signature not in self._pipelines:
            define = partial(self._define, jobs[0].mode if jpegs else None, nodes[0])
            self._pipelines[signature] = dali.FedPipeline(define, self._gpu, self._threads)

        if jpegs:
            inputs = dali.region_inputs(jpegs, [job.frame.window for job in jobs])
        else:
            inputs = {"pixels": [np.array(job.window_pixels(), order="C") for job in jobs]}
        for number, alike in enumerate(zip(*nodes, strict=True)):
            for name in alike[0].fed:
                inputs[f"{name}_{number}"] = [node.fed[name] for node in alike]
        with timed(self.counts, "decode"):  # The graph does not tell its steps apart.
            return self._pipelines[signature].run(inputs)

    def _define(self, jpeg_mode: str | None, nodes: list[Node]) -> Any:
        if jpeg_mode:
            image = dali.decode_and_cut(jpeg_mode, self._backend)
        else:
            image = fn.external_source(name="pixels", layout="HWC", device=self._backend)
        for number, node in enumerate(nodes):
            fed = {name: fn.external_source(name=f"{name}_{number}") for name in node.fed}
            image = node.build(image, *node.fixed, **fed)
        return image


def _nodes(job: Job) -> list[Node]:
    return [*describe_frame(job.frame), *(node for op in job.passes for node in describe_pass(op))]
