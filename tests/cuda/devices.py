import pytest
import torch

_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=_GPU)])


def on_a_gpu(test):
    return _GPU[0](_GPU[1](test))


def keep_busy(cycles=10**8):
    """Queues a twentieth of a second of work on the current stream."""
    torch.cuda._sleep(cycles)
