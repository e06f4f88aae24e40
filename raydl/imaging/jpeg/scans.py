"""Takes a JPEG file apart into its scans, to see whether whole parts of it are missing."""

import re
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\x02-\xcf\xd8-\xfe]")  # Restart markers belong to their scan.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_HOLE = bytes(512)  # A disk's smallest sector.
_START_OF_SCAN, _RESTART_INTERVAL, _END_OF_IMAGE, _COMMENT = 0xDA, 0xDD, 0xD9, 0xFE
_METADATA = (*range(0xE0, 0xF0), _COMMENT)
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_ALL_COEFFICIENTS = bytes([0, 63, 0])


class Segment(NamedTuple):
    marker: int
    body: bytes
    coded: bytes  # What follows the header of a scan.

    def to_bytes(self) -> bytes:
        return (
            bytes([0xFF, self.marker])
            + (len(self.body) + 2).to_bytes(2, "big")
            + self.body
            + self.coded
        )


class Scans:
    """The segments that decoding needs, without metadata and without stray bytes between them."""

    def __init__(self, data: bytes) -> None:
        self._segments: list[Segment] = []
        self._frame = b""
        self._is_progressive = False
        found = _MARKER.search(data, len(START))
        while found and (marker := found[0][1]) != _END_OF_IMAGE:
            start = found.end() + 2
            stop = found.end() + int.from_bytes(data[found.end() : start], "big")
            found = _MARKER.search(data, stop)
            self._add(marker, data[start:stop], data[stop : found.start() if found else None])
        # A download that reserved its room and then stopped.
        self.end_in_a_hole = found is None and data.endswith(_HOLE)

    def _add(self, marker: int, body: bytes, following: bytes) -> None:
        if marker in _SEQUENTIAL + _PROGRESSIVE:
            self._frame = body
            self._is_progressive = marker in _PROGRESSIVE
        if marker == _START_OF_SCAN:
            if self._frame and not self._is_progressive:  # Some cameras leave these bytes zero.
                body = body[:-3] + _ALL_COEFFICIENTS
            self._segments.append(Segment(marker, body, following))
        elif marker not in _METADATA:
            self._segments.append(Segment(marker, body, b""))

    def to_bytes(self) -> bytes:
        return b"".join([START, *(segment.to_bytes() for segment in self._segments), END])

    @property
    def is_one_scan(self) -> bool:
        return sum(segment.marker == _START_OF_SCAN for segment in self._segments) == 1

    def lack_a_scan(self) -> bool:
        """Whether the scans fail to give each coefficient bit by bit, down to its last."""
        bits_left: dict[tuple[int, int], int] = {}
        for marker, body, _ in self._segments:
            if marker != _START_OF_SCAN:
                continue
            first, last, bits = body[-3:]
            before, after = divmod(bits, 16)
            for component in body[1:-3:2]:
                for number in range(first, last + 1):
                    if before != bits_left.get((component, number), 0):
                        return True
                    bits_left[component, number] = after
        return len(bits_left) < 64 * len(self._sampling()) or any(bits_left.values())

    def lack_a_restart(self) -> bool:
        """Whether a scan has fewer restart markers than its size calls for."""
        interval = 0
        for marker, body, coded in self._segments:
            if marker == _RESTART_INTERVAL:
                interval = int.from_bytes(body, "big")
            elif marker == _START_OF_SCAN and interval:
                expected = (self._mcu_count(components=body[1:-3:2]) - 1) // interval
                if len(_RESTART.findall(coded)) < expected:
                    return True
        return False

    def have_a_hole(self) -> bool:
        """Whether a long run of zeros lies within the coded data, and does not merely pad it."""
        intervals = (part for each in self._segments for part in _RESTART.split(each.coded))
        return any(_HOLE in interval.rstrip(b"\0\xff") for interval in intervals)

    def _sampling(self) -> dict[int, tuple[int, int]]:
        """Each component's blocks in an MCU, across and down."""
        pairs = zip(self._frame[6::3], self._frame[7::3], strict=False)
        return {component: divmod(factors, 16) for component, factors in pairs}

    def _mcu_count(self, components: bytes) -> int:
        """A component that has a scan to itself is coded one block at a time."""
        sampling = self._sampling()
        across, down = sampling[components[0]] if len(components) == 1 else (1, 1)
        mcu_width = 8 * max(factors[0] for factors in sampling.values())
        mcu_height = 8 * max(factors[1] for factors in sampling.values())
        height = int.from_bytes(self._frame[1:3], "big")
        width = int.from_bytes(self._frame[3:5], "big")
        return -(-width * across // mcu_width) * -(-height * down // mcu_height)
