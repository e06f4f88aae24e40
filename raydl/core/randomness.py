"""Random values as hashes of a key, so that each can be computed alone and again.

Stored checkpoints depend on every constant here; the recordings in tests/order guard them.
"""

import hashlib
import math
import struct
from typing import Any

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)
_EIGHT_WORDS = struct.Struct("<8Q")


def key(*parts: int | str) -> int:
    """A 64-bit hash of the parts. They stay apart: (1, 1) and (2, 0) are unrelated."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def derive(keys: Any, counters: Any) -> np.ndarray:
    """Output number `counter` of the SplitMix64 generator that starts at `key`, elementwise."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    value = np.asarray(keys, np.uint64) + steps * _GOLDEN
    value = (value ^ (value >> 30)) * _MIX_1
    value = (value ^ (value >> 27)) * _MIX_2
    return value ^ (value >> 31)


def uniforms(keys: object, counters: object) -> np.ndarray:
    """Floats in [0, 1), elementwise."""
    return (derive(keys, counters) >> 11) * 2.0**-53


class Draws:
    """The random numbers of one transform on one view of one sample."""

    __slots__ = ("_blocks", "_name", "_words")

    def __init__(self, sample_key: int, transform: int, view: str = "") -> None:
        self._name = f"{sample_key} {transform} {view} "
        self._blocks = 0
        self._words: list[int] = []

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        if not self._words:
            digest = hashlib.blake2b(f"{self._name}{self._blocks}".encode()).digest()
            self._words = list(_EIGHT_WORDS.unpack(digest))
            self._blocks += 1
        return low + (high - low) * ((self._words.pop() >> 11) * 2.0**-53)

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def beta(self, alpha: float) -> float:
        """From Beta(alpha, alpha). Logarithms keep a small alpha from giving 0 / 0."""
        difference = self._log_gamma(alpha) - self._log_gamma(alpha)
        return (1 + math.tanh(difference / 2)) / 2

    def _log_gamma(self, alpha: float) -> float:
        """Marsaglia and Tsang's method for `alpha + 1`, scaled down to `alpha`."""
        d = alpha + 2 / 3
        while True:
            radius = math.sqrt(-2 * math.log1p(-self.uniform()))
            normal = radius * math.cos(self.uniform(0, math.tau))
            v = (1 + normal / math.sqrt(9 * d)) ** 3
            if v > 0 and math.log1p(-self.uniform()) < normal**2 / 2 + d * (1 - v + math.log(v)):
                return math.log(d * v) + math.log1p(-self.uniform()) / alpha

    def below(self, count: int) -> int:
        return int(self.uniform() * count)

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability
