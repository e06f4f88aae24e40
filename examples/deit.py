"""DeiT's and ConvNeXt's augmentation: `python -m examples.deit FOLDER`."""

import sys

import torch

import raydl
from raydl import samplers, sources
from raydl import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def augmentation(classes: int, side: int = 224) -> list[T.Transform]:
    return [
        T.Decode(),
        T.RandomResizedCrop(side, interpolation="bicubic"),
        T.RandomHorizontalFlip(),
        T.RandAugment(),  # Or T.TrivialAugmentWide().
        T.Normalize(MEAN, STD),
        T.RandomErasing(0.25, value="random"),
        T.RandomChoice([T.MixUp(0.8, num_classes=classes), T.CutMix(1.0, num_classes=classes)]),
    ]


def main(folder: str, **options: object) -> float:
    photos = sources.ImageFolder(folder)
    classes = len(photos.classes)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 16, stride=16), torch.nn.Flatten(), torch.nn.LazyLinear(classes)
    )
    with raydl.Loader(
        photos,
        global_batch_size=12,
        sampler=samplers.Repeated(times=3),
        transform=augmentation(classes),
        **options,
    ) as loader:
        for batch in loader:
            # The labels are soft: a weight for each class.
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            loss.backward()
    return loss.item()


if __name__ == "__main__":
    print(f"loss {main(sys.argv[1]):.2f}")
