"""Sizes from headers, against Pillow's `exif_transpose` of the whole file."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin, features

from raydl import transforms as T
from raydl.errors import BadImage, StorageError
from raydl.imaging.headers import upright_size
from raydl.transforms.internal.chain import Chain
from tests.helpers.support import encode, photo, real_data

LARGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 700, 3), np.uint8))
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


class Counted:
    def __init__(self, data):
        self.data = data
        self.reads = []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, part):
        self.reads.append(len(self.data[part]))
        return self.data[part]


def exif(orientation, padding=0):
    tags = Image.Exif()
    tags[0x0112] = orientation
    tags[0x010E] = "x" * padding
    return tags.tobytes()


def chunk(kind, content):
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def png_ending_in(*chunks):
    file = encode(LARGE, "PNG", compress_level=0)
    return file[:-12] + b"".join(chunks) + file[-12:]


def png_in_chunks(lengths, ending=b""):
    rows = np.pad(np.asarray(LARGE).reshape(500, -1), ((0, 0), (1, 0)))
    stream = io.BytesIO(zlib.compress(rows.tobytes(), 0))
    parts = [chunk(b"IDAT", stream.read(length)) for length in (*lengths, -1)]
    return encode(LARGE, "PNG")[:33] + b"".join(parts) + ending + chunk(b"IEND", b"")


def png_with_xmp():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", XMP, zip=True)
    return encode(LARGE, "PNG", pnginfo=info, compress_level=0)


def with_fill_bytes(jpeg):
    return jpeg[:2] + b"\xff\xff" + jpeg[2:]


TURN = chunk(b"eXIf", exif(6)[6:])
# For each file, the most bytes that may be read of it.
FILES = {
    "jpeg": (lambda: encode(LARGE), 4096),
    "progressive": (lambda: encode(LARGE, progressive=True, exif=exif(8)), 4096),
    "jpeg with xmp": (lambda: encode(LARGE, xmp=XMP.encode()), 4096),
    "long jpeg header": (
        lambda: encode(LARGE, quality=100, exif=exif(6, 60_000), icc_profile=bytes(150_000)),
        1 << 18,
    ),
    "irregular jpeg": (lambda: with_fill_bytes(encode(LARGE, exif=exif(6))), None),
    "png": (png_ending_in, 13_000),
    "png with exif": (lambda: encode(LARGE, "PNG", exif=exif(5), compress_level=0), 13_000),
    "png with xmp": (png_with_xmp, 13_000),
    "png ending in exif": (lambda: png_ending_in(TURN), 13_000),
    "png ending in much": (lambda: png_ending_in(TURN, chunk(b"prVt", bytes(200_000))), 99_000),
    "png of one chunk": (lambda: png_in_chunks([], TURN), 13_000),
    "png of uneven chunks": (lambda: png_in_chunks(range(5000, 5100), TURN), None),
    "webp": (lambda: encode(LARGE, "WEBP", method=0), 4096),
    "lossless webp": (lambda: encode(LARGE, "WEBP", lossless=True, method=0), 4096),
    "webp with a profile": (lambda: encode(LARGE, "WEBP", icc_profile=b"odd", method=0), 4096),
    "webp with exif": (lambda: encode(LARGE, "WEBP", exif=exif(7), method=0), 9000),
    "webp with xmp": (lambda: encode(LARGE, "WEBP", xmp=XMP.encode(), method=0), 9000),
    "tiff": (lambda: encode(LARGE, "TIFF", exif=exif(6), compression="tiff_lzw"), 13_000),
    "gif": (lambda: encode(LARGE.convert("L"), "GIF"), 4096),
    "bmp": (lambda: encode(LARGE, "BMP"), 4096),
    "ppm": (lambda: encode(LARGE, "PPM"), 4096),
    "jpeg 2000": (lambda: encode(photo(200, 300), "JPEG2000"), 4096),
}
if features.check("avif"):
    FILES["avif"] = (lambda: encode(photo(), "AVIF", exif=exif(6)), None)


def as_pillow_says(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).size[::-1]


def as_decode_says(file):
    return Chain([T.Decode()]).record([{"image": file}], [0], None)[0]["image"].size


@pytest.mark.parametrize("name", FILES)
def test_the_size_is_the_upright_one_and_little_is_read(name):
    make, most_bytes = FILES[name]
    file = Counted(make())
    assert upright_size(file) == as_pillow_says(file.data) == as_decode_says(file.data)
    assert most_bytes is None or sum(file.reads) <= most_bytes
    assert upright_size(file.data, is_remote=True) == as_decode_says(file.data)


def test_a_first_block_may_end_anywhere_in_a_jpegs_header():
    plain = encode(photo(90, 120), quality=100, xmp=XMP.encode())
    header_end = plain.index(b"\xff\xda")
    for length in range(4096 - header_end - 30, 4096 - header_end + 10):
        comment = b"\xff\xfe" + struct.pack(">H", length) + bytes(length - 2)
        assert upright_size(plain[:2] + comment + plain[2:]) == (120, 90)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF"])
def test_a_damaged_header_is_a_bad_image_or_agrees_with_decode(format):
    whole = encode(photo(20, 30), format, exif=exif(6))
    chance = np.random.default_rng(0)
    files = [whole[:length] for length in range(0, 90, 3)]
    for place in chance.integers(0, 120, 100).tolist():
        files.append(whole[:place] + chance.bytes(1) + whole[place + 1 :])
    for file in files:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (decoded,) = Chain([T.Decode()]).record([{"image": file}], [0], None)
            try:
                size = upright_size(file)
            except BadImage:
                size = None
        assert not isinstance(decoded, dict) or size == decoded["image"].size


@pytest.mark.filterwarnings("ignore:no connection")
def test_trouble_with_the_storage_is_no_damage():
    class Failing(Counted):
        def __getitem__(self, part):
            if self.reads:
                raise StorageError("no connection")
            return super().__getitem__(part)

    with pytest.raises(StorageError):
        upright_size(Failing(FILES["tiff"][0]()))


def test_real_files():
    for path in (real_data("images") / "ordinary").iterdir():
        assert upright_size(path.read_bytes()) == as_pillow_says(path.read_bytes())
