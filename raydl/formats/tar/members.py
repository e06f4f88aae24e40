"""The values in a tar sample's members."""

import io
import math

import numpy as np

from raydl.formats.text.json_values import parse_json


def decode(field: str, data: bytes) -> object:
    """By the last part of the extension. Anything else stays bytes; nothing is unpickled."""
    extension = field.rpartition(".")[2]
    if extension in ("cls", "cls2"):
        return int(data.decode("utf-8-sig"))
    if extension in ("txt", "text"):
        return data.decode("utf-8-sig")
    if extension == "json":
        return parse_json(data)
    return _array(data) if extension == "npy" else data


def _array(data: bytes) -> np.ndarray:
    """`numpy.load` would allocate whatever the header claims before looking at the data."""
    file, npy = io.BytesIO(data), np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("the array holds pickled objects, which are never loaded")
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if fortran else "C").astype(dtype.newbyteorder("="))
