"""Transforms turn raw samples into tensors. They take torchvision's names and arguments."""

from raydl.transforms.affine import RandomAffine
from raydl.transforms.base import Transform
from raydl.transforms.blur import GaussianBlur
from raydl.transforms.cast import Cast
from raydl.transforms.colour import ColorJitter, Grayscale
from raydl.transforms.crop import CenterCrop, Crop, RandomCrop, RandomResizedCrop
from raydl.transforms.custom import Dali, Map
from raydl.transforms.decode import Decode
from raydl.transforms.erasing import RandomErasing
from raydl.transforms.flip import RandomHorizontalFlip, RandomVerticalFlip, Rotate90
from raydl.transforms.lookup import Lookup
from raydl.transforms.normalize import Normalize, ToFloat
from raydl.transforms.pad import Pad, PadToMultiple
from raydl.transforms.resize import RandomShortestSize, Resize
from raydl.transforms.sanitize import SanitizeBoundingBoxes
from raydl.transforms.structure import Rename, Select

__all__ = [
    "Cast",
    "CenterCrop",
    "ColorJitter",
    "Crop",
    "Dali",
    "Decode",
    "GaussianBlur",
    "Grayscale",
    "Lookup",
    "Map",
    "Normalize",
    "Pad",
    "PadToMultiple",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomShortestSize",
    "RandomVerticalFlip",
    "Rename",
    "Resize",
    "Rotate90",
    "SanitizeBoundingBoxes",
    "Select",
    "ToFloat",
    "Transform",
]
