"""Transforms turn raw samples into tensors. They take torchvision's names and arguments."""

from raydl.transforms.crop import CenterCrop, RandomCrop, RandomResizedCrop
from raydl.transforms.decode import Decode
from raydl.transforms.flip import RandomHorizontalFlip
from raydl.transforms.normalize import Normalize, ToFloat
from raydl.transforms.resize import Resize

__all__ = [
    "CenterCrop",
    "Decode",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToFloat",
]
