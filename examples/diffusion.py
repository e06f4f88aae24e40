"""Buckets and size conditioning, as for SDXL: `python -m examples.diffusion FOLDER`."""

import sys

import torch

import raydl
from raydl import samplers, sources
from raydl import transforms as T


def sizes_around(side: int, step: int) -> list[tuple[int, int]]:
    """Returns sizes of about `side` squared pixels, from 4:1 to 1:4, in multiples of `step`."""
    heights = range(side // 2, side, step)
    wide = [(height, round(side**2 / height / step) * step) for height in heights]
    return [*wide, (side, side), *(size[::-1] for size in wide)]


def make_loader(photos: sources.ImageFolder, side: int, **options: object) -> raydl.Loader:
    resize = T.ResizeToBucket(sizes_around(side, step=side // 16))
    return raydl.Loader(
        photos,
        global_batch_size=8,
        sampler=samplers.Grouped(resize.assign(photos.aspect_ratios)),
        transform=[T.Decode(), resize, T.RandomHorizontalFlip(), T.Normalize(0.5, 0.5)],
        **options,
    )


def time_ids(batch: raydl.Batch) -> torch.Tensor:
    target_size = batch["original_size"].new_tensor(batch["image"].shape[2:])
    conditions = [batch["original_size"], batch["crop_top_left"]]
    return torch.cat([*conditions, target_size.expand(len(batch["image"]), 2)], dim=1)


class Denoiser(torch.nn.Module):
    """A tiny stand-in for a U-Net, which takes images of any size and the same conditions."""

    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv2d(3, 16, 3, padding=1)
        self.conditions = torch.nn.Linear(7, 16)
        self.last = torch.nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, noisy: torch.Tensor, level: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        shift = self.conditions(torch.cat([level.view(-1, 1), ids / 1024], dim=1))
        return self.last((self.first(noisy) + shift[:, :, None, None]).relu())


def main(folder: str, side: int = 256, epochs: int = 2, **options: object) -> list[float]:
    """Returns the mean loss of each epoch."""
    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    with make_loader(sources.ImageFolder(folder), side, **options) as loader:
        for epoch in range(epochs):
            total = 0.0
            for batch in loader:
                noise = torch.randn_like(batch["image"])
                level = torch.rand(len(noise), 1, 1, 1)
                noisy = torch.lerp(batch["image"], noise, level)
                loss = (model(noisy, level, time_ids(batch)) - noise).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            losses.append(total / len(loader))
            print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1])
