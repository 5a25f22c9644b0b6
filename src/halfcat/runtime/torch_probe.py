"""Finds the way to torch's OpenMP team, without starting it.

OpenMP has no call that says whether a thread has a team, and a team that halfcat started would make torch
hang in a forked child. GNU's libgomp, which torch uses on Linux, keeps a pointer to each thread's pool of
workers in thread-local storage. Where that cannot be found, halfcat uses its own workers only.
"""

import ctypes
import os
import sys
from contextlib import suppress
from ctypes import c_int64, c_void_p
from pathlib import Path

from halfcat.runtime.state import OpenMP

#: How many words of libgomp's thread-local storage are searched. It is no shorter in any release.
_WORDS = 14
_RTLD_DI_TLS_DATA = 10
#: The flag of a process that has been forked and has not called exec.
_PF_FORKNOEXEC = 0x40


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), c_void_p).value or 0


def _is_forked() -> bool:
    """Whether this is a forked child, even if halfcat was imported after the fork. Its team would hang."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _PF_FORKNOEXEC)


def _pool_offset(library: ctypes.CDLL) -> int:
    """Watch a new thread enter a parallel region of one thread, which makes a pool but no worker."""
    found: list[int] = []
    libc = ctypes.PyDLL(None)
    libc.pthread_self.restype = c_int64
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    libc.dladdr(library.GOMP_parallel, info)
    gomp = ctypes.CDLL(os.fsdecode(info[0] or b""))

    @ctypes.CFUNCTYPE(None)
    def watch() -> None:
        storage = c_int64()
        if libc.dlinfo(c_void_p(gomp._handle), _RTLD_DI_TLS_DATA, ctypes.byref(storage)) or not storage.value:
            return
        words = (c_int64 * _WORDS).from_address(storage.value)
        before = list(words)
        gomp.GOMP_parallel(gomp.omp_get_thread_num, None, 1, 0)
        changed = [i for i in range(_WORDS) if words[i] != before[i]]
        found.extend(storage.value + 8 * i - libc.pthread_self() for i in changed)

    # The join of a threading.Thread returns before the thread has ended.
    thread, unlocked = c_void_p(), ctypes.CDLL(None)
    if unlocked.pthread_create(ctypes.byref(thread), None, watch, None) == 0:
        unlocked.pthread_join(thread, None)
    return found[0] if len(found) == 1 else 0


def describe(openmp: OpenMP) -> None:
    """Fill in as much as can be found. Nothing, if torch is not imported."""
    with suppress(KeyError, AttributeError, OSError):
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        openmp.get_num_threads = _address(library, "torch_get_num_threads")
        openmp.in_parallel = _address(library, "omp_in_parallel")
        openmp.parallel_for = _address(library, "torch_parallel_for")
        if not _is_forked() and not sys.is_finalizing():
            openmp.pool_offset = _pool_offset(library)
