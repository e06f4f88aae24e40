"""The compiled parser of `Example` records declines a block, or reads it as protobuf does.

`make fuzz` runs many more cases, from another seed.
"""

import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from tfrecord import TFRecordWriter

import raydl
from raydl import sources
from raydl.core.compiled import IS_BUILT
from raydl.formats.options import Options
from raydl.formats.tfrecord.blocks import BlockParser
from raydl.formats.tfrecord.proto import Parser
from testbed.writers import write_tfrecord
from tests.helpers.support import REPOSITORY, loader

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="needs the compiled code")
CASES = int(os.environ.get("FUZZ_CASES", 4000))
SEED = int(os.environ.get("FUZZ_SEED", 0))
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
NAMES = ["words", "ids", "scores"]
KINDS = [pa.string(), pa.binary(), pa.int64(), pa.uint8(), pa.float32(), pa.float16(), pa.bool_()]


def features(chance, count):
    numbers = [0, 1, 1, 200, -1, 2**63 - 1, -(2**63)][: chance.choice([3, 4, 7])]
    return {
        "words": (chance.choices([b"", b"a", "é".encode(), b"long" * 40], k=count), "byte"),
        "ids": (chance.choices(numbers, k=count), "int"),
        "scores": (chance.choices([0.0, 1.0, -0.1, 1e30], k=count), "float"),
        "other": chance.choice([([b"\xff"], "byte"), ([300], "int"), ([0.5], "float")]),
    }


def message(chance, count):
    return TFRecordWriter.serialize_tf_example(features(chance, count))


def damaged(chance, original):
    data = bytearray(original)
    at = chance.randrange(len(data))
    match chance.randrange(4):
        case 0:
            data[at] ^= 1 << chance.randrange(8)
        case 1:
            data[at] = chance.choice([0x00, 0x0A, 0x12, 0x1A, 0x7F, 0x80, 0xFF])
        case 2:
            del data[at : at + chance.choice([1, 3, 1000])]
        case 3:
            data[at:at] = chance.choice([b"\xff" * 10, b"\x0a\x00", chance.randbytes(2)])
    return bytes(data)


def comparable(value):
    if isinstance(value, dict):
        return [(name, comparable(part)) for name, part in value.items()]
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.flags.writeable, repr(value.tolist())
    return value


def is_accepted(options, messages):
    rows = BlockParser(options)([data + TFRecordWriter.masked_crc(data) for data in messages])
    if rows is not None:
        assert comparable(rows) == comparable(list(map(Parser(options), messages)))
    return rows is not None


@pytest.mark.filterwarnings("ignore:overflow")
def test_every_stated_type_gives_what_the_records_give_one_by_one():
    chance = random.Random(SEED)
    accepted = 0
    for _ in range(CASES // 4):
        item = chance.choice(KINDS)
        nested = [pa.list_(item), pa.list_(item, 2), pa.list_(pa.list_(item, 2))]
        name = chance.choice(NAMES)
        columns = {name: chance.choice([None, item, *nested]), "ids": None}
        options = Options(columns, fill_null=chance.choice([None, {name: 1}]))
        counts = chance.choice([[1, 1], [2, 2], [0, 0], [0, 2, 4], [3, 1]])
        accepted += is_accepted(options, [message(chance, count) for count in counts])
    assert accepted > CASES // 20


def test_damaged_messages(tmp_path):
    chance = random.Random(SEED)
    messages = [damaged(chance, message(chance, chance.randrange(4))) for _ in range(CASES)]
    messages.append(message(chance, 1) + message(chance, 2))  # protobuf merges the two.
    options = Options(dict.fromkeys(NAMES))
    accepted = sum(is_accepted(options, [data]) for data in messages)
    assert CASES // 20 < accepted < CASES // 2

    if not shutil.which("g++"):
        pytest.skip("needs g++")
    csrc = REPOSITORY / "csrc"
    files = [Path(__file__).with_name("fuzz_driver.cpp"), csrc / "examples.cpp"]
    driver = tmp_path / "driver"
    build = ["g++", "-std=c++17", *SANITIZERS, f"-I{csrc}", *files, "-o", driver]
    subprocess.run(build, check=True)
    cases = b"".join(struct.pack("=I", len(data)) + data for data in messages)
    assert int(subprocess.check_output(driver, input=cases)) == accepted


@pytest.mark.parametrize("fault", ["checksum", "utf-8"])
def test_one_bad_record_of_a_block_is_named(tmp_path, fault):
    words = [b"good", b"good", b"evil" if fault == "checksum" else b"\xff", b"good"]
    path = write_tfrecord(tmp_path / "a.tfrecord", [{"word": (each, "byte")} for each in words])
    path.write_bytes(path.read_bytes().replace(b"evil", b"good"))
    stream = sources.Stream(path, shuffle_buffer=0, columns={"word": pa.string()})
    with pytest.raises(raydl.SampleError, match=f"record 2: .*{fault}"):
        list(loader(stream, 2))
