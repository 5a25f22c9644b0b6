"""Which of a worker's blocks are filled again, and when they are given up."""

import os
import threading
import time
from collections.abc import Callable

from halfcat.batches.block import SharedBlock, size_for

#: A block serves a field this many times smaller at most. Trades reuse against what a kept batch takes.
LOOSEST_FIT = 1.25
#: All blocks together take at most this many times the most that has lately been in use, plus these bytes.
HEADROOM, SLACK_BYTES = 1.25, 4 * 1024 * 1024
#: A block that has not been filled for this many seconds is given up.
IDLE_SECONDS = 1.0
#: How many blocks are watched for their return. Trades the time of a search against batches of many fields.
MOST_WATCHED = 512
#: About this many blocks go on huge pages, which are faster to make, map and free. A hoard does not, since
#: in a virtual machine whose host takes back free memory, each new huge page costs more than small ones.
HUGE_BLOCKS = 16


class BlockPool:
    """A block that is given up while the trainer holds it lives on there, and goes with its last view."""

    def __init__(self) -> None:
        self._lock, self._process = threading.Lock(), 0
        # The blocks that the worker has no view of, oldest first, each with the time when it let go.
        self._watched: dict[SharedBlock, float] = {}
        # The bytes of those and of the blocks that it has views of, and the most that were lately in use.
        self._bytes = self._peak = 0

    def start(self) -> None:
        """Hand out blocks in this process, though not in its forked children."""
        self._process = os.getpid()
        threading.Thread(target=self._reap, name="halfcat-blocks", daemon=True).start()

    def take(self, nbytes: int, descriptor_share: float) -> SharedBlock | None:
        """A free or new block; or None, if memory is short or that share of the descriptors is in use."""
        if self._process != os.getpid():
            return None
        size = size_for(nbytes)
        with self._lock:
            for block in reversed(list(self._watched)):  # the newest is the likeliest to be in cache
                if size <= block.size <= LOOSEST_FIT * size and block.is_free():
                    del self._watched[block]
                    return block
            self._make_room(size)
            return self._create(size, descriptor_share)

    def give(self, block: SharedBlock) -> None:
        """The worker's last view of it is gone. This takes no lock, since a finalizer calls it."""
        self._watched[block] = time.monotonic()

    def _make_room(self, size: int) -> None:
        free = {block for block in list(self._watched) if block.is_free()}
        self._peak = max(self._peak, self._bytes + size - sum(block.size for block in free))
        limit = HEADROOM * self._peak + SLACK_BYTES - size
        if self._bytes > limit or len(self._watched) >= MOST_WATCHED:
            self._retire(
                lambda block: len(self._watched) >= MOST_WATCHED or (self._bytes > limit and block in free)
            )

    def _create(self, size: int, descriptor_share: float) -> SharedBlock | None:
        last_descriptor = int(os.sysconf("SC_OPEN_MAX") * descriptor_share)
        while True:
            try:
                block = SharedBlock.create(size, last_descriptor, huge=self._bytes < HUGE_BLOCKS * size)
            except OSError:
                before = self._bytes
                self._retire(lambda block: True)
                if self._bytes == before:
                    return None
            else:
                self._bytes += size
                return block

    def _retire(self, is_unwanted: Callable[[SharedBlock], bool]) -> None:
        for block in list(self._watched):
            if is_unwanted(block) and not block.is_in_transit():
                del self._watched[block]
                self._bytes -= block.size
                block.retire()

    def _reap(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 2)
            with self._lock:
                self._retire(lambda block: self._watched[block] < time.monotonic() - IDLE_SECONDS)
                self._peak = min(self._peak, self._bytes)
