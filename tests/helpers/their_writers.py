"""Files that other libraries have written, and what those libraries read back from them."""

import json
import shutil
import tarfile
from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

ARCHIVE = Path(__file__).parents[1] / "fixtures/their_writers/files.tar.gz"


def unpack(folder):
    """Returns the expected values."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def write_examples(place):
    """Writes the arrays, shards and token files that the manual's examples speak of."""
    theirs = place / "theirs"
    unpack(theirs)
    shutil.copytree(theirs / "mds/splits", place / "c4")
    shutil.copytree(theirs / "old.zarr", place / "weather.zarr", ignore=lambda *_: ["objects"])
    for ending in (".bin", ".idx"):
        name = f"_text_document{ending}"
        shutil.copy(theirs / f"megatron/a{name}", place / f"corpus{name}")
    shutil.rmtree(theirs)
    (place / "volumes").mkdir()
    with h5py.File(place / "volumes/0.h5", "w") as file:
        file.update(volume=np.ones((2, 4, 4, 4)), label=[0, 1])
    np.save(place / "x-0.npy", np.ones((2, 4, 4, 3), np.uint8))
    np.save(place / "y-0.npy", [0, 1])


def plain(value):
    """Returns all that tells a value from others, as JSON."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, Image.Image):
        return [value.mode, *value.size, value.tobytes().hex()]
    if isinstance(value, bytes | Decimal):
        return repr(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind in "OTU" or (value.dtype == np.int64 and not value.shape):
        return value.tolist()
    return [value.dtype.name, value.tolist()]
