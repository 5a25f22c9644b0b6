"""The structs that Python shares with the compiled threads and memory pool."""

from ctypes import Structure, c_int64

from halfcat.core.table import words

MAX_THREADS = 256
HUGE_PAGE = 2 * 1024 * 1024
#: How many separate free ranges are remembered. Trades the time of a search against mappings and reuse.
POOL_SLOTS = 8192
#: Smaller results come from the backend's allocator, which reuses them without system calls.
POOLED_BYTES = 512 * 1024
#: From this size malloc maps fresh pages every time, so huge pages gain even with recycling off.
MAPPED_BYTES = 32 * 1024 * 1024

Atomic = c_int64 * 1
#: A ``cpu_set_t``: a bit for each of 1,024 CPUs.
CpuSet = c_int64 * 16


class Worker(Structure):
    """One of halfcat's own threads, on a cache line of its own."""

    _fields_ = (
        ("asleep", Atomic),
        ("working", Atomic),
        *words("thread", "alarm"),  # its pthread_t, and the lock that it sleeps on
        *words("due"),  # when it was woken, or its nap ended
        *words("preempted"),  # set by a caller that found it without a core in the middle of a job
        *words("avoided"),  # the CPU that its affinity leaves to the caller
        *words("padding"),
    )


class Team(Structure):
    """halfcat's own workers and the job that they are offered. Times are in nanoseconds."""

    _fields_ = (
        *words("serve", "take_tasks"),  # addresses of compiled functions
        *words("limit", "follows_torch"),  # the most threads for a call, and whether torch's count lowers it
        *words("serial_key"),  # of the thread-local value behind `control.this_thread.serial`
        *words("has_cpus"),  # whether workers run on `cpus`, and not on those of the caller
        ("cpus", CpuSet),
        *words("burst", "burst_ends"),  # the work of calls in close succession, and its deadline
        ("busy", Atomic),
        ("slots", Atomic),
        ("done", Atomic),
        *words("tasks", "spin_until", "size"),
        ("workers", Worker * MAX_THREADS),
    )


class OpenMP(Structure):
    """The way to torch's OpenMP team. An address or offset is 0 where it is not known."""

    _fields_ = (
        *words("get_num_threads", "in_parallel", "parallel_for"),
        *words("pool_offset"),  # from a thread's pthread_t to its pointer to a GompPool
        *words("largest"),  # a larger team would exceed the process's cores or CPU quota
        *words("checksum"),  # of the GompPool, when it was last seen
        *words("usable_until", "backoff_until", "sampled"),
    )


class Extent(Structure):
    """A range of addresses, in whole pages."""

    _fields_ = words("start", "size")


class Extents(Structure):
    """Ranges that do not touch, the oldest first, and their total size."""

    _fields_ = (*words("count", "bytes"), ("items", Extent * (POOL_SLOTS + 1)))


class Pool(Structure):
    """Recycled memory. Sizes are in bytes."""

    _fields_ = (
        ("lock", Atomic),
        *words("process"),  # the ID of the process whose threads may hold the lock
        *words("limit"),  # the most to keep, from the option `cache_bytes`
        *words("live", "peak"),  # what results hold now, and the most that they have held lately
        *words("latest"),  # the address of the latest block
        *words("idle"),  # the least that was kept since the timer's last round: no result needed that much
        *words("reap", "reaping"),  # the timer thread's function, and whether it is running
        *words("patience"),  # the ticks that a round lasts beyond the first
        *words("reaped", "reaped_at"),  # what the timer last released, until it is missed, and when
        ("kept", Extents),  # free and resident
        ("vacant", Extents),  # free, and mapped without pages
    )
