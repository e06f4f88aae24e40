"""A GPU for machines without one: DALI's CPU operators, and shared memory."""

from raydl.runtime.gpu import Gpu
from tests.helpers.host_memory import HostMemory


class StandInGpu(Gpu):
    def __init__(self):
        super().__init__("cpu")

    def backend(self, threads):
        from raydl.imaging.backends.gpu import GpuBackend

        return GpuBackend("cpu", threads)

    def make_current(self):
        pass

    def memory(self):
        return HostMemory()
