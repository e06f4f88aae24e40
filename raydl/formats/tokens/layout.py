"""Finds where the tokens of a file lie, and their type, from all that the file says about itself.

A header or an index file states the type. A raw file states nothing, so a sample of its tokens is
checked against the type that the user gave.
"""

import io
import math
import posixpath
import re
import struct
from typing import NamedTuple

import numpy as np

from raydl.errors import ArgumentError, DataError, StorageError
from raydl.formats.arrays.flat import npy_header
from raydl.formats.compression import refuse_if_compressed
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.retries import is_denied

_SAMPLE_BYTES = 4096

# llm.c and modded-nanogpt put 256 int32 before the tokens: one of these, a version and the count.
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024
_LLM_C_OTHER_FILES = {
    20240522: "multiple-choice questions",
    20240328: "a tokenizer",
    20240326: "model weights",
    20240803: "model weights",
}

# Megatron, GPT-NeoX, fairseq and lit-gpt share these codes.
_DTYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_MMAP_INDEX = struct.Struct("<9sQBQ")  # Magic, version, dtype code and number of sequences.
_LAZY_INDEX = struct.Struct("<8sQQQQQ")  # Magic, version, code, item size, sequences and sizes.
_LIT_GPT_HEADER = struct.Struct("<7sQBQ")  # Magic, version, dtype code and number of tokens.

# Each is long enough that no real tokens begin with it.
_OTHER_FORMATS = {
    rb"MMIDIDX\0\0|TNTIDX\0\0": "an index. Give the .bin file beside it",
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write. Save it with numpy.save",
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0al\xfc": "a pickle. Save it with numpy.save",
    rb'.{3}\0{5}\{"[ -~]{3}': "a safetensors file, which sources.ArrayFiles reads",
    rb"\x89HDF\r\n": "an HDF5 file, which sources.ArrayFiles reads",
    rb"ARROW1|\xff{4}..\0\0\x10\0\0\0": "an Arrow file. Give its rows to sources.Pack",
    rb"PAR1\x15": "a Parquet file. Give sources.Parquet of it to sources.Pack",
    rb"\x1f\x8b\x08[\0\x08].{4}[\0\x02\x04][\0\x03\x13\xff]": "compressed with gzip. Decompress it",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it",
}

_LEAST_MARKER = -1000  # Small negative numbers, such as -100 and -1, mark labels and padding.
_FEWEST_TO_JUDGE = 8
_MOST_HIGH = 16  # The high half of a 32-bit token is below this in a vocabulary of a million.
_TWICE_AS_WIDE = {1: "uint16", 2: "uint32", 4: "int64"}


class Layout(NamedTuple):
    offset: int
    dtype: np.dtype
    tokens: int
    index_file: File | None = None  # The `.idx` file that states all this.


def holds_tokens(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and np.can_cast(dtype, np.int64)


def layout_of(fetcher: Fetcher, stated: np.dtype | None, file: File) -> Layout:
    """Returns the file's layout. `stated` is the user's dtype, which must agree with the file."""
    if not file.size:
        return Layout(0, np.dtype(np.uint8), 0)
    head = _read(fetcher, file, 0, _SAMPLE_BYTES)
    witness = file
    layout = _npy_layout(file, head) or _llm_c_layout(file, head)
    if layout is None:
        _refuse_other_formats(fetcher, file, head)
        if index := _index_beside(file):
            witness = index
            layout = _indexed_layout(fetcher, index, file.size)
    if layout is None:
        return _raw_layout(fetcher, file, head, stated)

    if not holds_tokens(layout.dtype):
        raise DataError(f"{file} holds {layout.dtype}, but tokens must be integers that fit int64.")
    if stated is not None and stated.name != layout.dtype.name:
        subject = "it" if witness is file else file
        raise ArgumentError(
            f"dtype is {stated}, but {witness} says that {subject} holds {layout.dtype}. "
            "Leave dtype out."
        )
    expected_size = layout.offset + layout.tokens * layout.dtype.itemsize
    if expected_size != file.size:
        raise DataError(
            f"{file} is cut off or damaged: it has {file.size:,} bytes, but {witness} states "
            f"{layout.tokens:,} tokens of {layout.dtype}, which make {expected_size:,}."
        )
    return layout if witness is file else layout._replace(index_file=witness)


def document_bounds(fetcher: Fetcher, file: File, layout: Layout) -> np.ndarray:
    """Returns the token at which each document of a file starts, and the end.

    The index has each sequence's length and offset, and the sequence at which each document starts.
    A document has several sequences if it was split into sentences.
    """
    if not file.size:
        return np.zeros(1, np.int64)
    index = layout.index_file
    head = _read(fetcher, index, 0, _MMAP_INDEX.size + 8) if index else b""
    if index is None or not head.startswith(b"MMIDIDX"):
        raise ArgumentError(
            f"{file} has no .idx file in Megatron's present format beside it, which would say "
            "where its documents end. Pass length= to read windows of that many tokens."
        )
    assert index.size
    *_, sequences = _MMAP_INDEX.unpack_from(head)
    lengths_at = _lengths_at(index, sequences)
    offsets_at = lengths_at + 4 * sequences
    documents_at = offsets_at + 8 * sequences
    documents = int.from_bytes(head[_MMAP_INDEX.size : lengths_at], "little")
    if index.size < documents_at + 8 * documents:
        raise DataError(f"{index} is cut off: it is too short for its {documents - 1:,} documents.")

    lengths = np.frombuffer(_read(fetcher, index, lengths_at, 4 * sequences), "<i4")
    offsets = np.frombuffer(_read(fetcher, index, offsets_at, 8 * sequences), "<i8")
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if lengths.min() < 0 or not np.array_equal(offsets, bounds[:-1] * layout.dtype.itemsize):
        raise DataError(f"{index} is damaged: its offsets do not fit its lengths.")
    if documents <= 1:  # Its writer marked none, so each sequence stands alone.
        return bounds
    firsts = np.frombuffer(_read(fetcher, index, documents_at, 8 * documents), "<i8")
    if firsts[0] != 0 or firsts[-1] > sequences or (np.diff(firsts) < 0).any():
        raise DataError(f"{index} is damaged: its documents do not fit its sequences.")
    if firsts[-1] < sequences:  # Its writer did not end the last document.
        firsts = np.append(firsts, sequences)
    return bounds[firsts]


def _npy_layout(file: File, head: bytes) -> Layout | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):  # Some programs call raw files .npy.
        return None
    opened = io.BytesIO(head)
    shape, is_fortran, dtype = npy_header(file, opened)
    if is_fortran and len(shape) > 1:
        raise DataError(f"{file} is in Fortran order. Save it with numpy.ascontiguousarray.")
    return Layout(opened.tell(), dtype, math.prod(shape))


def _llm_c_layout(file: File, head: bytes) -> Layout | None:
    if len(head) < _LLM_C_HEADER:
        return None
    magic, _, tokens = struct.unpack_from("<3i", head)
    if magic in _LLM_C_OTHER_FILES:
        raise DataError(f"{file} is llm.c's file of {_LLM_C_OTHER_FILES[magic]}, not of tokens.")
    if magic not in _LLM_C_DTYPES:
        return None
    dtype = np.dtype(_LLM_C_DTYPES[magic])
    if file.size == _LLM_C_HEADER + 4 * tokens:  # Forks widen the tokens and keep the old magic.
        dtype = np.dtype("<u4")
    return Layout(_LLM_C_HEADER, dtype, tokens)


def _refuse_other_formats(fetcher: Fetcher, file: File, head: bytes) -> None:
    if not file.path.endswith((".bin", ".npy")):  # Tokens can look like a short signature.
        refuse_if_compressed(file, head)
    if head.startswith(b"LITPKDS") and len(head) >= _LIT_GPT_HEADER.size:
        _, _, code, _ = _LIT_GPT_HEADER.unpack_from(head)
        raise DataError(
            f"{file} is a packed file of lit-gpt (LITPKDS), which Tokens does not read. Convert it "
            f'with numpy.save(new_path, numpy.fromfile(path, "{_dtype_of(file, code)}", '
            f"offset={_LIT_GPT_HEADER.size}))."
        )
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise DataError(f"{file} is not a file of tokens. It is {description}.")

    # These begin with a count of samples, then the offset of each and that of the file's end.
    count, first_offset = struct.unpack("<2I", head[:8].ljust(8))
    if count and first_offset == 4 * (count + 2):
        last_offset = _read(fetcher, file, first_offset - 4, 4)
        if int.from_bytes(last_offset, "little") == file.size:
            raise DataError(
                f"{file} is not a file of tokens. It is a chunk of LitData or Mosaic Streaming. "
                "sources.MDS reads Mosaic's. Give LitData's own dataset to sources.Pack."
            )


def _index_beside(file: File) -> File | None:
    stem, extension = posixpath.splitext(file.path)
    if extension != ".bin":
        return None
    try:
        entry = file.store.stat(f"{stem}.idx")
    except StorageError as error:
        if not is_denied(error):
            raise
        return None  # A signed URL or a narrow policy denies all other files, present or not.
    if entry is None or not entry.size:
        return None
    return File(file.store, f"{stem}.idx", entry.size, entry.modified)


def _indexed_layout(fetcher: Fetcher, index: File, data_size: int) -> Layout | None:
    """Reads an index of Megatron or fairseq. Returns `None` for any other file."""
    assert index.size
    head = _read(fetcher, index, 0, _LAZY_INDEX.size).ljust(_LAZY_INDEX.size, b"\0")
    if head.startswith(b"TNTIDX\0\0"):
        _, _, code, _, sequences, sizes = _LAZY_INDEX.unpack(head)
        has_documents = index.size > _LAZY_INDEX.size + 16 * (sequences + 1) + 8 * sizes
        if not has_documents:
            raise DataError(
                f"{index} is of fairseq's lazy format, which stores each token plus one. "
                "Preprocess the data with --dataset-impl mmap."
            )
        dtype = _dtype_of(index, code)
        return Layout(0, dtype, data_size // dtype.itemsize)
    if not head.startswith(b"MMIDIDX\0\0"):
        return None

    _, _, code, sequences = _MMAP_INDEX.unpack_from(head)
    dtype = _dtype_of(index, code)
    # Each sequence's int32 length follows, and then its int64 offset.
    offsets_at = _lengths_at(index, sequences) + 4 * sequences
    offsets_end = offsets_at + 8 * sequences
    if index.size < offsets_end:
        raise DataError(f"{index} is cut off: it is too short for its {sequences:,} sequences.")
    if not sequences:
        return Layout(0, dtype, 0)
    (last_length,) = struct.unpack("<i", _read(fetcher, index, offsets_at - 4, 4))
    (last_offset,) = struct.unpack("<q", _read(fetcher, index, offsets_end - 8, 8))
    return Layout(0, dtype, last_offset // dtype.itemsize + last_length)


def _lengths_at(index: File, sequences: int) -> int:
    """Before the lengths, Megatron counts its documents, and fairseq does not."""
    if index.size == _MMAP_INDEX.size + 12 * sequences:
        return _MMAP_INDEX.size
    return _MMAP_INDEX.size + 8


def _dtype_of(file: File, code: int) -> np.dtype:
    if code not in _DTYPE_CODES:
        raise DataError(f"{file} has the dtype code {code}, which stands for no integer type.")
    return np.dtype(_DTYPE_CODES[code])


def _raw_layout(fetcher: Fetcher, file: File, head: bytes, dtype: np.dtype | None) -> Layout:
    assert file.size
    if dtype is None:
        raise ArgumentError(
            f"{file} does not say what its tokens are. Pass dtype= with the type that they were "
            'written as: often "uint16" for a vocabulary of up to 65,536, and otherwise "uint32".'
        )
    if file.size % dtype.itemsize:
        raise DataError(f"{file} is cut off, or does not hold {dtype}: it has {file.size:,} bytes.")

    sample = head
    if file.size >= 4 * _SAMPLE_BYTES:  # The start may be padding.
        middle = file.size // 2 // _SAMPLE_BYTES * _SAMPLE_BYTES
        sample += _read(fetcher, file, middle, _SAMPLE_BYTES)
    if problem := _sign_of_another_dtype(sample, dtype, file.size):
        raise ArgumentError(
            f"{file} does not seem to hold {dtype}: {problem}. If {dtype} is right, save the "
            "tokens with numpy.save, whose files state their type."
        )
    return Layout(0, dtype, file.size // dtype.itemsize)


def _sign_of_another_dtype(sample: bytes, dtype: np.dtype, file_size: int) -> str | None:
    """Compares the two halves of each value, or of each pair of values.

    The high half of a real token is far smaller than its low half. Two tokens that were read as
    one have halves of like size, and one token that was read as two has every other value near 0.
    """
    size = dtype.itemsize
    tokens = np.frombuffer(sample, dtype)
    if size >= 4:
        low, high = _halves(sample, size, dtype.byteorder)
        if len(high) and high.max() >= _MOST_HIGH and 4 * high.mean() > low.mean():
            return (
                f"it would have tokens such as {tokens.max():,}, which look like several shorter "
                f'tokens in one. Try dtype="uint{4 * size}"'
            )
    if size <= 4 and file_size % (2 * size) == 0:
        low, high = _halves(sample, 2 * size, dtype.byteorder)
        is_varied = len(np.unique(low)) >= _FEWEST_TO_JUDGE
        if is_varied and high.min() == 0 and high.max() < min(_MOST_HIGH, low.max() / 64):
            return (
                f"every other token would be at most {high.max()}, as if longer tokens were cut "
                f'in two. Try dtype="{_TWICE_AS_WIDE[size]}"'
            )
    if tokens.min() < _LEAST_MARKER:
        return f"it would have negative tokens such as {tokens.min():,}. Try an unsigned type"
    return None


def _halves(sample: bytes, size: int, byte_order: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the low and the high halves of the values of `size` bytes, except for markers."""
    values = np.frombuffer(sample, f"{byte_order.replace('|', '<')}i{size}").astype(np.int64)
    values = values[(values >= 0) | (values < _LEAST_MARKER)]
    bits = 4 * size
    mask = (1 << bits) - 1
    return values & mask, (values >> bits) & mask


def _read(fetcher: Fetcher, file: File, offset: int, length: int) -> bytes:
    """Reads a range, or as much of it as the file has."""
    length = min(length, (file.size or 0) - offset)
    if length <= 0:
        return b""
    return fetcher.read_one(Span(file, offset, length))
