"""A block of memory that a worker and the trainer share. Linux only.

A block is a file without a name (a memfd), so it takes no room in /dev/shm and the kernel frees it with
its last mapping, however the processes end. The worker keeps a descriptor. The trainer opens that through
/proc, which only the same user can do, and keeps none.
"""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from contextlib import suppress

from halfcat.runtime.mappings import FileMapping, call_libc
from halfcat.runtime.state import HUGE_PAGE

#: Puts shared memory on huge pages even where the system's default does not. Linux 6.1 and later.
MADV_COLLAPSE = 25
MFD_CLOEXEC = 1
#: How many messages may refer to one filling of a block. Further ones carry a copy.
LOANS = 62
# The state of a loan. Only the worker writes SENT and only the receiver the others, so there is no lock.
RETURNED, SENT, HELD = range(3)

#: Where another process finds a block: the worker's process ID, its descriptor, and the block's name.
Ticket = tuple[int, int, str]


class Header(ctypes.Structure):
    """The start of a block: one cache line, so that the data is aligned."""

    _fields_ = (
        ("retired", ctypes.c_bool),  # the worker has given the block up, so no further loan will come
        ("inherited", ctypes.c_bool),  # a forked child may have a view, whose end nobody will report
        ("loans", ctypes.c_uint8 * LOANS),
    )


HEADER_BYTES = ctypes.sizeof(Header)
_NO_VIEWS = bytes(HEADER_BYTES - 1)


def has_memfd() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.pythonapi, "memfd_create")


def _memfd_create(name: str) -> int:
    """The C function, since conda's builds of Python lack ``os.memfd_create``."""
    text = ctypes.create_string_buffer(name.encode())
    return call_libc("memfd_create", ctypes.addressof(text), MFD_CLOEXEC)


def size_for(nbytes: int) -> int:
    """The size of a block for ``nbytes``, rounded up so that batches of similar sizes share blocks."""
    needed = nbytes + HEADER_BYTES
    step = max(1 << needed.bit_length() >> 4, mmap.PAGESIZE)  # at most an eighth
    return -(-needed // step) * step


class SharedBlock(FileMapping):
    """One process's mapping of a block. It lasts as long as this object."""

    def __init__(self, descriptor: int, ticket: Ticket) -> None:
        super().__init__(descriptor, for_huge_pages=True)
        self.ticket = ticket
        self.header = Header.from_address(self.address)

    def is_free(self) -> bool:
        """Whether no other process has, or is about to get, a view of it."""
        return bytes(self.header)[1:] == _NO_VIEWS

    def is_in_transit(self) -> bool:
        """Whether a message that names the worker's descriptor has yet to be read."""
        return SENT in bytes(self.header.loans)

    def retire(self) -> None:
        """In the worker: give the block up. If it is free, its pages go now, whoever still has it mapped."""
        self.header.retired = True
        if self.is_free():
            os.ftruncate(self.ticket[1], HEADER_BYTES)

    @classmethod
    def create(cls, size: int, last_descriptor: int, *, huge: bool) -> "SharedBlock":
        """Every page is reserved now, so a lack of memory is an OSError here and not a bus error later.

        So is a descriptor above ``last_descriptor``, which means that the process has few left.
        """
        name = f"halfcat-{os.urandom(8).hex()}"
        descriptor = _memfd_create(name)
        try:
            if descriptor > last_descriptor:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            block = cls(descriptor, (os.getpid(), descriptor, name))
            if huge and size >= HUGE_PAGE:
                for start in range(0, size, HUGE_PAGE):  # the kernel collapses only a range that has a page
                    os.posix_fallocate(descriptor, start, 1)
                with suppress(OSError):
                    call_libc("madvise", block.address, size, MADV_COLLAPSE)
            os.posix_fallocate(descriptor, 0, size)
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(block, os.close, descriptor).atexit = False
        return block

    @classmethod
    def open(cls, ticket: Ticket) -> "SharedBlock":
        process, number, name = ticket
        path = f"/proc/{process}/fd/{number}"
        if name not in os.readlink(path):
            raise FileNotFoundError(f"the worker that made this batch, process {process}, has ended")
        with open(path, "r+b", buffering=0) as file:
            return cls(file.fileno(), ticket)
