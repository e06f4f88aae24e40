import pytest
import torch


@pytest.fixture(autouse=True)
def torchvision_resizes_bytes(monkeypatch):
    """Old releases go through floats unless the processor has exactly AVX2, and round otherwise."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
