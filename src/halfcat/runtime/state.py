"""The structs that Python shares with the compiled threads and memory pool."""

from ctypes import Structure, c_int64

from halfcat.core.table import words

MAX_THREADS = 256
#: Freed blocks that are remembered. One that goes unused while this many others are freed is released.
POOL_SLOTS = 2048
#: Smaller results come from the backend's allocator, which reuses them without system calls.
POOLED_BYTES = 512 * 1024
#: From this size malloc maps fresh pages every time, so huge pages gain even with recycling off.
MAPPED_BYTES = 32 * 1024 * 1024

Atomic = c_int64 * 1


class Team(Structure):
    """halfcat's own worker threads, and the addresses that parallel work goes through."""

    _fields_ = (
        *words("parallel_for", "take_tasks"),
        *words("for_torch"),  # whether the array that was last described is a tensor
        *words("backoff"),  # calls on NumPy arrays that are yet to keep off torch's threads
        ("busy", Atomic),
        ("slots", Atomic),
        ("done", Atomic),
        *words("function", "context", "workers"),
        ("asleep", c_int64 * MAX_THREADS),
        ("alarms", c_int64 * MAX_THREADS),
    )


class Pool(Structure):
    """A ring of freed blocks. A block belongs to whoever swaps it out of its slot, so there is no lock."""

    _fields_ = (
        *words("limit"),
        ("held", Atomic),
        ("next", Atomic),
        ("blocks", c_int64 * POOL_SLOTS),
        ("sizes", c_int64 * POOL_SLOTS),
    )
