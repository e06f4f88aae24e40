"""Dataclasses of uneven length, a generator of the dataset's own, and None for a bad sample."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


@dataclass
class Utterance:
    units: torch.Tensor
    speaker: int


class Utterances(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()
        self.longest = 4

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 5:
            return None
        units = self.rng.integers(1, 50, self.rng.integers(2, self.longest + 1))
        return Utterance(torch.from_numpy(units), index % 2)


def pad(items):
    items = [item for item in items if item is not None]
    units = torch.nn.utils.rnn.pad_sequence([item.units for item in items], batch_first=True)
    return units, torch.tensor([item.speaker for item in items])


if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

dataset = Utterances()
loader = DataLoader(dataset, 8 // world, sampler=DistributedSampler(dataset), collate_fn=pad)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.EmbeddingBag(50, 2))
optimizer = torch.optim.Adam(model.parameters())
for longest in (4, 12):
    dataset.longest = longest
    for units, speakers in loader:
        torch.nn.functional.cross_entropy(model(units), speakers).backward()
        optimizer.step()
        optimizer.zero_grad()
