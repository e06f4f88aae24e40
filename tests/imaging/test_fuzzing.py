"""Damaged JPEGs under AddressSanitizer and UBSan: declined, or decoded as the reference does.

`make fuzz` runs many more cases, from another seed.
"""

import os
import re
import shutil
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from raydl.core.failure import Failure
from raydl.errors import BadImage
from raydl.imaging import native
from raydl.imaging.backends.base import Job
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.encoded import CHANNELS, read_header
from tests.helpers.jpegs import between, picture, random_jpeg, random_steps
from tests.helpers.support import REPOSITORY

CASES, SEED = int(os.environ.get("FUZZ_CASES", 2000)), int(os.environ.get("FUZZ_SEED", 0))
FLAGS = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
MARKERS = [0x00, 0x01, 0xC0, 0xC2, 0xC4, 0xD0, 0xD1, 0xD8, 0xD9, 0xDA, 0xDB, 0xDC, 0xDD, 0xFF]
SEGMENTS = [
    *(b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([colours]) for colours in range(3)),
    b"\xff\xe0\0\x07JFIF\0",
    b"\xff\xe1\0\x0cExif\0\0II*\0",
    b"\xff\xe2\0\x0eICC_PROFILE\0",
    b"\xff\xdd\0\x04\0\x01",
    b"\xff\xfe\0\x02",
]


@pytest.fixture
def driver(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    csrc = REPOSITORY / "csrc"
    sources = [Path(__file__).with_name("fuzz_driver.cpp"), *csrc.glob("*.cpp")]
    sources.remove(csrc / "module.cpp")

    def build(source):
        made = tmp_path / f"{source.stem}.o"
        subprocess.run(
            ["g++", *FLAGS, "-ffp-contract=off", f"-I{csrc}", "-c", source, "-o", made], check=True
        )
        return made

    with ThreadPoolExecutor(2) as pool:
        subprocess.run(
            ["g++", *FLAGS, *pool.map(build, sources), "-o", tmp_path / "driver"], check=True
        )
    with subprocess.Popen(
        tmp_path / "driver", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield process
    assert process.returncode == 0


def mutated(chance, original):
    data = bytearray(original)
    scan = original.index(b"\xff\xda") + 14
    segments = [found.start() for found in re.finditer(rb"\xff[\xc0-\xfe]", original)]
    at = between(chance, 0, scan) if chance.random() < 0.4 else between(chance, scan, len(data) + 9)
    at, segment = min(at, len(data) - 1), int(chance.choice(segments))
    match between(chance, 0, 9):
        case 0 | 1:
            data[at] ^= 1 << between(chance, 0, 7)
        case 2:
            data[at : at + 4] = chance.bytes(4)
        case 3:
            del data[at : at + between(chance, 1, 40)]
        case 4:
            data[at:at] = bytes([0xFF, chance.choice(MARKERS)])
        case 5:
            data[at:] = b"\xff\xd9" * between(chance, 0, 1)
        case 6:  # The first bytes of a segment say the most.
            place = min(segment + between(chance, 2, 18), len(data) - 1)
            data[place] = chance.choice([0, 1, 2, 3, 0x11, 0x12, 0x21, 0x22, 0xFF])
        case 7:
            own = original[
                segment : segment + 2 + int.from_bytes(data[segment + 2 : segment + 4], "big")
            ]
            data[segment : segment + len(own)] = own * int(chance.choice([0, 2]))
        case 8:
            data[segment:segment] = chance.choice(np.array(SEGMENTS, object))
        case 9:  # Coarse steps make the inverse DCT overflow.
            table = original.index(b"\xff\xdb") + 5
            data[table : table + 64] = bytes([between(chance, 1, 255)]) * 64
    return bytes(data)


def claimed_size(data):
    try:
        size = read_header(data).size
    except BadImage:
        return None
    return size if 0 < size[0] * size[1] < 1_000_000 else None


def ask(driver, chance, data, job):
    out = np.empty((*job.frame.size, CHANNELS[job.mode]), np.uint8)
    _, down, across, radius, antialias, *_ = native.task(out, job.frame, out)
    others = [between(chance, 0, 1), between(chance, 1, 70), between(chance, 1, 70)]
    case = [len(data), job.origin.shrink, out.shape[2], radius, antialias, *others, *down, *across]
    driver.stdin.write(struct.pack(f"{len(case)}i", *case) + data)
    driver.stdin.flush()
    verdict = driver.stdout.read(1)
    assert verdict, "the driver has died"
    if verdict == b"\0":
        return None
    return np.frombuffer(driver.stdout.read(out.size), np.uint8).reshape(out.shape)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
def test_mutated_files(driver, monkeypatch):
    monkeypatch.setattr(native, "IS_BUILT", False)  # The kernels must not vouch for themselves.
    reference, outcomes = ReferenceBackend(), Counter()
    for number in range(CASES):
        chance = np.random.default_rng([SEED, number])
        original = random_jpeg(chance, 1, 80)
        data = mutated(chance, original)
        # Where Python would refuse a file first, the kernels still get it, for their bounds' sake.
        size = claimed_size(data)
        mode = "L" if number % 8 == 0 else "RGB"
        can_shrink = mode == "RGB" and min(size or claimed_size(original)) >= 8
        shrink = int(chance.choice([1, 1, 2, 4, 8])) if can_shrink else 1
        wanted = picture(data if size else original, [], mode, shrink)
        for op in random_steps(chance, wanted.size):
            wanted = wanted.then(op)
        job = Job.of(wanted)
        pixels = ask(driver, chance, data, job)
        outcomes["declined" if pixels is None else "decoded"] += 1
        if pixels is not None and size and job.origin.height_at:
            (expected,) = reference.render([wanted])
            assert not isinstance(expected, Failure), (SEED, number)
            assert np.array_equal(pixels, expected.array), (SEED, number)
            outcomes["compared"] += 1
    assert min(outcomes["declined"], outcomes["compared"]) > CASES / 5, outcomes
