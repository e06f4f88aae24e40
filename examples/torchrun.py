"""Without Ray: each process builds the same loader, and takes its own shard.

torchrun --nproc-per-node 2 -m examples.torchrun
"""

import torch
import torch.distributed as distributed

from examples.points import make_loader


def main() -> None:
    distributed.init_process_group("gloo")
    shard = make_loader().shard(distributed.get_rank(), distributed.get_world_size())
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _epoch in range(shard.epoch, 3):
        for batch in shard:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
            loss.backward()
            optimizer.step()
    print(f"rank {shard.rank} ended on {batch.indices.tolist()} with loss {loss:.2f}\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
