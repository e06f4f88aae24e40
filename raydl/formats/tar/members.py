"""Decodes the members of a tar sample that hold labels, text, JSON or arrays."""

import io
import math

import numpy as np

from raydl.formats.text.json_values import parse_json


def decode(field: str, data: bytes) -> object:
    """Goes by the last part of the extension. Anything else stays bytes; nothing is unpickled."""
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
    file = io.BytesIO(data)
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError("the array holds pickled objects, which are never loaded")
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    values = values.reshape(shape, order="F" if is_fortran else "C")
    return values.astype(dtype.newbyteorder("="))
