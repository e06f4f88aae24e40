"""Shared memory in the place of a GPU's, so that the CUDA channel's logic runs anywhere."""

import contextlib
import os
import weakref

import torch

from raydl.runtime.transport import memory_file


class Happened:
    def query(self):
        return True

    def synchronize(self):
        pass


class HostMemory:
    """With the methods of `CudaMemory`."""

    def on_stream(self):
        return contextlib.nullcontext()

    def event(self):
        return Happened()

    def allocate(self, size):
        descriptor = memory_file.create("raydl-stand-in")
        os.ftruncate(descriptor, size)
        address = (f"/proc/{os.getpid()}/fd/{descriptor}", size)
        buffer = open_buffer(*address)
        weakref.finalize(buffer, os.close, descriptor)
        return buffer, open_buffer, address

    def release_for_the_dead(self, address):
        pass


def open_buffer(path, size):
    if os.path.getsize(path) != size:
        raise OSError(f"{path} is no longer the buffer that was leased")
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
