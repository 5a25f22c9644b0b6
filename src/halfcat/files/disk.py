"""Two hints that make writing faster on Linux, and that Python's os module does not offer."""

import ctypes
import errno
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_START = _TO_THE_END = ctypes.c_int64(0)
_SYNC_FILE_RANGE_WRITE = 2


def reserve(descriptor: int, size: int) -> None:
    """Reserved space is faster to write, and a full disk shows at once.

    ``os.posix_fallocate`` is not used: on file systems without the call it writes to every block instead.
    """
    failed = _libc and _libc.fallocate(descriptor, 0, _START, ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(code, os.strerror(code))


def start_writeback(descriptor: int) -> None:
    """Start writing dirty pages without waiting, so that little is left for the final sync."""
    if _libc:
        _libc.sync_file_range(descriptor, _START, _TO_THE_END, _SYNC_FILE_RANGE_WRITE)
