"""Sources give raw samples, by index or as a stream."""

from raydl.core.schema import Array
from raydl.sources.base import Selection, Source
from raydl.sources.coco import Coco
from raydl.sources.concat import Concat
from raydl.sources.folders import ImageFolder, VideoFolder
from raydl.sources.frames.source import Frames
from raydl.sources.function import Function
from raydl.sources.iterable.source import Iterable
from raydl.sources.mix.source import Mix
from raydl.sources.pack.source import Pack
from raydl.sources.parquet import Parquet
from raydl.sources.preprocess.source import Preprocess
from raydl.sources.ray_dataset.source import RayDataset
from raydl.sources.stream.source import Stream
from raydl.sources.table import Table
from raydl.sources.tfrecord import TFRecord
from raydl.sources.tokens import Tokens
from raydl.sources.webdataset import WebDataset
from raydl.storage.lazy_file import File
from raydl.streams.stages.functions import batched

__all__ = [
    "Array",
    "Coco",
    "Concat",
    "File",
    "Frames",
    "Function",
    "ImageFolder",
    "Iterable",
    "Mix",
    "Pack",
    "Parquet",
    "Preprocess",
    "RayDataset",
    "Selection",
    "Source",
    "Stream",
    "TFRecord",
    "Table",
    "Tokens",
    "VideoFolder",
    "WebDataset",
    "batched",
]
