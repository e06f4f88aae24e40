"""An endless iterable dataset that divides its work among a DataLoader's workers."""

import itertools
import random

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Sessions(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for user in itertools.count(first, step):
            yield {"items": torch.tensor([user % 49 + 1, random.randint(1, 49)]), "buys": user % 2}


if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

loader = DataLoader(Sessions(), batch_size=8 // world, num_workers=1)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.EmbeddingBag(50, 2))
optimizer = torch.optim.Adam(model.parameters())
batches = iter(loader)
for _step in range(6):
    batch = next(batches)
    torch.nn.functional.cross_entropy(model(batch["items"]), batch["buys"]).backward()
    optimizer.step()
    optimizer.zero_grad()
