"""Sources give raw samples, by index or as a stream."""

from raydl.core.schema import Array
from raydl.sources.array_files.source import ArrayFiles
from raydl.sources.arrow import Arrow
from raydl.sources.base import Selection, Source
from raydl.sources.chunked.layout import ChunkLayout
from raydl.sources.chunked.source import Chunked
from raydl.sources.chunked.table import ChunkedTable
from raydl.sources.coco import Coco
from raydl.sources.concat import Concat
from raydl.sources.delta import Delta
from raydl.sources.folders import ImageFolder, VideoFolder
from raydl.sources.frames.source import Frames
from raydl.sources.function import Function
from raydl.sources.iterable.source import Iterable
from raydl.sources.lance import Lance
from raydl.sources.lerobot.source import LeRobot
from raydl.sources.mds import MDS
from raydl.sources.mix.source import Mix
from raydl.sources.pack.source import Pack
from raydl.sources.paired_files import PairedFiles
from raydl.sources.parquet import Parquet
from raydl.sources.preprocess.source import Preprocess
from raydl.sources.ray_dataset.source import RayDataset
from raydl.sources.stream.source import Stream
from raydl.sources.table.source import Table
from raydl.sources.tfrecord import TFRecord
from raydl.sources.tokens import Tokens
from raydl.sources.voc import Voc
from raydl.sources.webdataset import WebDataset
from raydl.sources.windows.source import Windows
from raydl.sources.yolo import Yolo
from raydl.storage.access import Storage
from raydl.storage.lazy_file import File
from raydl.streams.stages.functions import batched

__all__ = [
    "MDS",
    "Array",
    "ArrayFiles",
    "Arrow",
    "ChunkLayout",
    "Chunked",
    "ChunkedTable",
    "Coco",
    "Concat",
    "Delta",
    "File",
    "Frames",
    "Function",
    "ImageFolder",
    "Iterable",
    "Lance",
    "LeRobot",
    "Mix",
    "Pack",
    "PairedFiles",
    "Parquet",
    "Preprocess",
    "RayDataset",
    "Selection",
    "Source",
    "Storage",
    "Stream",
    "TFRecord",
    "Table",
    "Tokens",
    "VideoFolder",
    "Voc",
    "WebDataset",
    "Windows",
    "Yolo",
    "batched",
]
