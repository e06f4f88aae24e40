"""Finds the offset and size of every record in a TFRecord file, from the headers alone."""

import numpy as np

from raydl.errors import DataError
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.tfrecord.framing import FOOTER, HEADER, length_in
from raydl.storage.fetcher import Fetcher
from raydl.storage.index_cache import Index, open_for_scan
from raydl.storage.listing import File


def scan(file: File, fetcher: Fetcher) -> Index:
    assert file.size is not None
    stored = open_for_scan(file, fetcher)
    offsets = []
    sizes = []
    offset = 0
    while offset < file.size:
        stored.seek(offset)
        header = stored.read(HEADER.size)
        size = length_in(header)
        if size is None:
            if not offset:
                refuse_if_compressed(file, header)
            raise DataError(
                f"{file} is cut off, damaged or no TFRecord file: offset {offset} holds no header."
            )
        offsets.append(offset)
        sizes.append(size)
        offset += HEADER.size + size + FOOTER.size
        if offset > file.size:
            raise DataError(
                f"{file} is cut off: the record at offset {offsets[-1]} claims {size} bytes, and "
                f"the file ends at {file.size}."
            )
    return {"offsets": np.array(offsets, np.int64), "sizes": np.array(sizes, np.int64)}
