"""Transforms turn raw samples into tensors. They take torchvision's names and arguments."""

from raydl.core.row_generator import RowGenerator
from raydl.transforms.affine import RandomAffine, RandomRotation
from raydl.transforms.albumentations import Albumentations
from raydl.transforms.auto_augment import RandAugment, TrivialAugmentWide
from raydl.transforms.base import Transform
from raydl.transforms.blur import GaussianBlur
from raydl.transforms.cast import Cast
from raydl.transforms.colour import ColorJitter, Grayscale
from raydl.transforms.containers import ByEpoch, Compose, RandomApply, RandomChoice
from raydl.transforms.crop import CenterCrop, Crop, RandomCrop, RandomResizedCrop
from raydl.transforms.custom import Dali, Map
from raydl.transforms.decode import Decode
from raydl.transforms.decode_audio import DecodeAudio
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.erasing import RandomErasing
from raydl.transforms.flip import RandomHorizontalFlip, RandomVerticalFlip, Rotate90
from raydl.transforms.iou_crop import RandomIoUCrop
from raydl.transforms.lookup import Lookup
from raydl.transforms.mixing import CutMix, MixUp
from raydl.transforms.mosaic import Mosaic
from raydl.transforms.normalize import Normalize, ToFloat
from raydl.transforms.pad import Pad, PadToMultiple, RandomZoomOut
from raydl.transforms.resize import RandomShortestSize, Resize, ScaleJitter
from raydl.transforms.sanitize import SanitizeBoundingBoxes
from raydl.transforms.structure import Rename, Select
from raydl.transforms.tone import (
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from raydl.transforms.views import Views

__all__ = [
    "Albumentations",
    "ByEpoch",
    "Cast",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Crop",
    "CutMix",
    "Dali",
    "Decode",
    "DecodeAudio",
    "DecodeVideo",
    "GaussianBlur",
    "Grayscale",
    "Lookup",
    "Map",
    "MixUp",
    "Mosaic",
    "Normalize",
    "Pad",
    "PadToMultiple",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Rename",
    "Resize",
    "Rotate90",
    "RowGenerator",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "Select",
    "ToFloat",
    "Transform",
    "TrivialAugmentWide",
    "Views",
]
