"""All of raydl's work on a GPU runs on one stream, so none of it queues behind a training step."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


@cache
def loading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def on_loading_stream(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.stream(loading_stream(device)) if device.type == "cuda" else nullcontext()
