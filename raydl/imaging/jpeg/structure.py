"""Takes a JPEG file apart into its scans, to see whether whole parts of it are missing."""

import math
import re
from typing import NamedTuple

START = b"\xff\xd8"
END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\x02-\xcf\xd8-\xfe]")  # Restart markers belong to their scan.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_HOLE = bytes(512)  # A disk's smallest sector.
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_END_OF_IMAGE = 0xD9
_COMMENT = 0xFE
_METADATA = (*range(0xE0, 0xF0), _COMMENT)
_SEQUENTIAL = (0xC0, 0xC1, 0xC9)
_PROGRESSIVE = (0xC2, 0xCA)
_ALL_COEFFICIENTS = bytes([0, 63, 0])


class Segment(NamedTuple):
    marker: int
    body: bytes
    coded: bytes  # What follows the header of a scan.

    def to_bytes(self) -> bytes:
        length = (len(self.body) + 2).to_bytes(2, "big")
        return bytes([0xFF, self.marker]) + length + self.body + self.coded

    @property
    def components(self) -> bytes:
        """The ids of the colour components that a scan codes."""
        return self.body[1:-3:2]


class Sampling(NamedTuple):
    """Counts a component's blocks in an MCU, the unit in which a scan is coded."""

    across: int
    down: int


class JpegStructure:
    """Holds the segments that decoding needs, without metadata or stray bytes between them."""

    def __init__(self, data: bytes) -> None:
        self._segments: list[Segment] = []
        self._frame_header = b""
        self._is_progressive = False
        found = _MARKER.search(data, len(START))
        while found and (marker := found[0][1]) != _END_OF_IMAGE:
            start = found.end() + 2
            stop = found.end() + int.from_bytes(data[found.end() : start], "big")
            found = _MARKER.search(data, stop)
            next_segment = found.start() if found else len(data)
            self._add(marker, body=data[start:stop], following=data[stop:next_segment])
        # This is what a download leaves that reserved its room and then stopped.
        self.ends_in_zeros = found is None and data.endswith(_HOLE)

    def _add(self, marker: int, body: bytes, following: bytes) -> None:
        if marker in _SEQUENTIAL + _PROGRESSIVE:
            self._frame_header = body
            self._is_progressive = marker in _PROGRESSIVE
        if marker == _START_OF_SCAN:
            if (
                self._frame_header and not self._is_progressive
            ):  # Some cameras leave these bytes zero.
                body = body[:-3] + _ALL_COEFFICIENTS
            self._segments.append(Segment(marker, body, following))
        elif marker not in _METADATA:
            self._segments.append(Segment(marker, body, b""))

    def to_bytes(self) -> bytes:
        return b"".join([START, *(segment.to_bytes() for segment in self._segments), END])

    @property
    def is_one_scan(self) -> bool:
        return sum(segment.marker == _START_OF_SCAN for segment in self._segments) == 1

    def lacks_a_scan(self) -> bool:
        """Returns whether the scans fail to give each coefficient, down to its last bit."""
        bits_left: dict[tuple[int, int], int] = {}
        for segment in self._segments:
            if segment.marker != _START_OF_SCAN:
                continue
            first, last, approximation = segment.body[-3:]
            left_before, left_after = divmod(approximation, 16)
            for component in segment.components:
                for coefficient in range(first, last + 1):
                    if left_before != bits_left.get((component, coefficient), 0):
                        return True
                    bits_left[component, coefficient] = left_after
        return len(bits_left) < 64 * len(self._sampling()) or any(bits_left.values())

    def lacks_a_restart(self) -> bool:
        """Returns whether a scan has fewer restart markers than its size calls for."""
        interval = 0
        for segment in self._segments:
            if segment.marker == _RESTART_INTERVAL:
                interval = int.from_bytes(segment.body, "big")
            elif segment.marker == _START_OF_SCAN and interval:
                expected = (self._mcu_count(segment.components) - 1) // interval
                if len(_RESTART.findall(segment.coded)) < expected:
                    return True
        return False

    def has_a_hole(self) -> bool:
        """Returns whether a long run of zeros lies within the coded data, and is no padding."""
        intervals = (part for each in self._segments for part in _RESTART.split(each.coded))
        return any(_HOLE in interval.rstrip(b"\0\xff") for interval in intervals)

    def _sampling(self) -> dict[int, Sampling]:
        """Returns the sampling of each component, by its id."""
        pairs = zip(self._frame_header[6::3], self._frame_header[7::3], strict=False)
        return {component: Sampling(*divmod(factors, 16)) for component, factors in pairs}

    def _mcu_count(self, components: bytes) -> int:
        """Returns the number of units in a scan of these components."""
        sampling = self._sampling()
        units = Sampling(across=1, down=1)
        if len(components) == 1:  # Such a scan is coded one block at a time.
            units = sampling[components[0]]
        mcu_width = 8 * max(each.across for each in sampling.values())
        mcu_height = 8 * max(each.down for each in sampling.values())
        height = int.from_bytes(self._frame_header[1:3], "big")
        width = int.from_bytes(self._frame_header[3:5], "big")
        columns = math.ceil(width * units.across / mcu_width)
        rows = math.ceil(height * units.down / mcu_height)
        return columns * rows
