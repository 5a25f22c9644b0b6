"""The order of an epoch, any stretch of which is worked out when it is needed."""

import ctypes
import hashlib
from typing import Any

import numpy as np

from halfcat.backends.base import Backend
from halfcat.backends.numpy.backend import NUMPY
from halfcat.core.status import OK, TINY
from halfcat.dispatch import Arguments, Operation, call
from halfcat.kernels.gather.feistel import HIGH_BITS, ROUNDS, SMALL_COUNT, SMALL_ROUNDS, Network, one_round
from halfcat.ops.math import MathBuiltin
from halfcat.sources.gathering import GATHER, unit


class _Shuffle(Operation):
    """The arguments are a Network's address, the first place and the step. ``out`` takes the rows."""

    builtin, spec = MathBuiltin(unit("order", "shuffle")), 0

    def precheck(self, backend: Backend, args: Arguments) -> int:
        # NumPy takes as long for a few places as the kernel for 100,000, so any dataset but a toy repays it.
        backend.note_slow_call()
        is_toy = 8 * Network.from_address(args[0]).count < backend.tiny_bytes and not GATHER.ready
        return TINY if is_toy else OK

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        address, start, step = args
        return _by_numpy(Network.from_address(address), start + step * np.arange(len(out)))


_SHUFFLE = _Shuffle()


def network_for(count: int, seed: int, epoch: int) -> Network:
    """It depends on no library's generator, so a checkpoint resumes alike under any release of them."""
    length = max(count - 1, 0).bit_length()
    bits = max((length + 1) // 2, length - HIGH_BITS)
    network = Network(count, bits, -(-count >> bits), SMALL_ROUNDS if count < SMALL_COUNT else ROUNDS)
    digest = hashlib.shake_128(f"{seed} {epoch}".encode()).digest(4 * len(network.keys))
    network.keys[:] = np.frombuffer(digest, "<u4").tolist()
    return network


def _by_numpy(network: Network, places: np.ndarray) -> np.ndarray:
    mask = (1 << network.bits) - 1
    low, high = (places & mask).astype(np.uint32), (places >> network.bits).astype(np.uint32)
    for i in range(network.rounds):
        low, high = one_round(low, high, network.keys[2 * i], network.keys[2 * i + 1], mask, network.size)
    rows = high.astype(np.int64) << network.bits | low
    if (outside := rows >= network.count).any():
        rows[outside] = _by_numpy(network, rows[outside])
    return rows


def shuffled(network: Network, start: int, stop: int, step: int) -> np.ndarray:
    """The rows at these places of the permutation, which are below its count."""
    rows = np.empty(len(range(start, stop, step)), np.int64)
    return call(_SHUFFLE, NUMPY, rows, (ctypes.addressof(network), start, step))
