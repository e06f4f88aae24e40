"""DINO's two large and six small views of each photo: `python -m examples.dino FOLDER`."""

import sys

import torch

import raydl
from raydl import sources
from raydl import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LARGE, SMALL = ["large_0", "large_1"], [f"small_{number}" for number in range(6)]


def view(side: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> T.Transform:
    return T.Compose(
        [
            T.RandomResizedCrop(side, scale, interpolation="bicubic"),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(side // 20 * 2 + 1)], p=blur),
            T.RandomSolarize(128, p=solarize),
            T.Normalize(MEAN, STD),
        ]
    )


def augmentation() -> list[T.Transform]:
    views = {
        LARGE[0]: view(224, (0.4, 1), blur=1),
        LARGE[1]: view(224, (0.4, 1), blur=0.1, solarize=0.2),
        **dict.fromkeys(SMALL, view(96, (0.05, 0.4), blur=0.5)),
    }
    return [T.Decode(), T.Views(views)]


def main(folder: str, **options: object) -> tuple[torch.Tensor, torch.Tensor]:
    photos = sources.ImageFolder(folder)
    with raydl.Loader(photos, global_batch_size=8, transform=augmentation(), **options) as loader:
        batch = next(iter(loader))
    # The teacher sees the large views, and the student all of them.
    return torch.cat([batch[name] for name in LARGE]), torch.cat([batch[name] for name in SMALL])


if __name__ == "__main__":
    print(*(views.shape for views in main(sys.argv[1])))
