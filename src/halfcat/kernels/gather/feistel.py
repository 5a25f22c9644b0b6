"""A keyed permutation of ``range(count)`` that gives any place of it without the others.

A number is cut into ``bits`` low bits and a high part below ``size``, and each round adds a hash of each to
the other: a Feistel network. The few results that are not below ``count`` go through it again.
"""

from ctypes import Structure, c_int64
from typing import Any

from halfcat.core.table import words

#: Rounds that it takes to pass tests of uniformity. Few bits mix slowly, and their many rounds cost little.
ROUNDS, SMALL_ROUNDS, SMALL_COUNT = 4, 16, 4096
#: The high part has at most this many bits, so that a product of two fits a uint32.
HIGH_BITS = 16


class Network(Structure):
    _fields_ = (*words("count", "bits", "size", "rounds"), ("keys", c_int64 * (2 * SMALL_ROUNDS)))


def _hash(x: Any) -> Any:
    x = x * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


def one_round(low: Any, high: Any, low_key: Any, high_key: Any, mask: Any, size: Any) -> tuple[Any, Any]:
    """In uint32 arithmetic, on NumPy arrays or on the lanes of a vector. ``mask`` has the low bits set."""
    low = low + _hash(high + low_key) & mask
    high = high + ((_hash(low + high_key) >> HIGH_BITS) * size >> HIGH_BITS) - size
    return low, high + (high >> 31) * size
