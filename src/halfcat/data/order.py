"""The order of an epoch, any stretch of which is worked out when it is needed."""

import hashlib

import numpy as np

from halfcat.kernels.gather.feistel import HIGH_BITS, ROUNDS, SMALL_COUNT, SMALL_ROUNDS, Network, one_round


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
    return _by_numpy(network, np.arange(start, stop, step))
