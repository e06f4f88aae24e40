"""Transforms turn raw samples into tensors. They take torchvision's names and arguments."""

from raydl.core.row_generator import RowGenerator
from raydl.transforms.affine import RandomAffine
from raydl.transforms.albumentations import Albumentations
from raydl.transforms.autocontrast import RandomAutocontrast
from raydl.transforms.base import Transform
from raydl.transforms.blur import GaussianBlur
from raydl.transforms.by_epoch import ByEpoch
from raydl.transforms.cast import Cast
from raydl.transforms.chat import Chat
from raydl.transforms.color_jitter import ColorJitter
from raydl.transforms.compose import Compose
from raydl.transforms.crop import CenterCrop, Crop, RandomCrop, RandomResizedCrop
from raydl.transforms.cutmix import CutMix
from raydl.transforms.dali import Dali
from raydl.transforms.decode import Decode
from raydl.transforms.decode_audio import DecodeAudio
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.equalize import RandomEqualize
from raydl.transforms.erasing import RandomErasing
from raydl.transforms.filter_3d import Filter3D
from raydl.transforms.flip import RandomHorizontalFlip, RandomVerticalFlip
from raydl.transforms.grayscale import Grayscale, RandomGrayscale
from raydl.transforms.heatmap import Heatmap
from raydl.transforms.invert import RandomInvert
from raydl.transforms.iou_crop import RandomIoUCrop
from raydl.transforms.log_mel import LogMel
from raydl.transforms.lookup import Lookup
from raydl.transforms.map import Map
from raydl.transforms.mixup import MixUp
from raydl.transforms.mosaic import Mosaic
from raydl.transforms.normalize import Normalize
from raydl.transforms.pad import Pad, PadToMultiple
from raydl.transforms.posterize import RandomPosterize
from raydl.transforms.process_images import ProcessImages
from raydl.transforms.rand_augment import RandAugment
from raydl.transforms.random_apply import RandomApply
from raydl.transforms.random_choice import RandomChoice
from raydl.transforms.rename import Rename
from raydl.transforms.resize import Resize
from raydl.transforms.resize_to_bucket import ResizeToBucket
from raydl.transforms.resize_to_budget import ResizeToBudget
from raydl.transforms.rotation import RandomRotation, Rotate90
from raydl.transforms.sanitize import SanitizeBoundingBoxes
from raydl.transforms.scale_jitter import ScaleJitter
from raydl.transforms.scene_3d import RandomScene3D
from raydl.transforms.select import Select
from raydl.transforms.sharpness import RandomAdjustSharpness
from raydl.transforms.shortest_size import RandomShortestSize
from raydl.transforms.solarize import RandomSolarize
from raydl.transforms.spec_augment import SpecAugment
from raydl.transforms.to_float import ToFloat
from raydl.transforms.tokenize import Tokenize
from raydl.transforms.trivial_augment import TrivialAugmentWide
from raydl.transforms.views import Views
from raydl.transforms.zoom_out import RandomZoomOut

__all__ = [
    "Albumentations",
    "ByEpoch",
    "Cast",
    "CenterCrop",
    "Chat",
    "ColorJitter",
    "Compose",
    "Crop",
    "CutMix",
    "Dali",
    "Decode",
    "DecodeAudio",
    "DecodeVideo",
    "Filter3D",
    "GaussianBlur",
    "Grayscale",
    "Heatmap",
    "LogMel",
    "Lookup",
    "Map",
    "MixUp",
    "Mosaic",
    "Normalize",
    "Pad",
    "PadToMultiple",
    "ProcessImages",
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
    "RandomScene3D",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Rename",
    "Resize",
    "ResizeToBucket",
    "ResizeToBudget",
    "Rotate90",
    "RowGenerator",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "Select",
    "SpecAugment",
    "ToFloat",
    "Tokenize",
    "Transform",
    "TrivialAugmentWide",
    "Views",
]
