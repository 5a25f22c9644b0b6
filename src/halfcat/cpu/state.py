"""The structs and keys that Python and the compiled CPU code share."""

from ctypes import POINTER, Structure, c_int64

from halfcat.plan.table import AXES, Table, words
from halfcat.plan.verdicts import KERNEL

MAX_THREADS = 256
MAX_KERNELS = 2048  # more than there are keys
#: Freed blocks that are remembered. One that goes unused while this many others are freed is released.
POOL_SLOTS = 2048
#: Smaller results come from the host's allocator, which reuses them without system calls.
POOLED_BYTES = 512 * 1024
#: From this size malloc maps fresh pages every time, so huge pages gain even with recycling off.
MAPPED_BYTES = 32 * 1024 * 1024

Atomic = c_int64 * 1

# A kernel's key is its family and four parameters, a byte each.
RUNS, LINE, CONVERT, TRANSPOSE, WEAVE, UNWEAVE = (KERNEL * family for family in range(1, 7))
FAMILY_MASK = KERNEL * 0xFF
FIRST, SECOND, THIRD, FOURTH = PARAMETERS = [KERNEL << 8 * i for i in range(1, 5)]
#: A LINE's key holds its step plus this, to keep the byte positive.
STEP_BIAS = 1
# The side of a transposition whose short rows touch, so that it is read or written as one stream.
PACKED_NEITHER, PACKED_SOURCE, PACKED_TARGET = range(3)

CACHE_LINE = 64
#: Bytes that kernels fetch ahead. The CPU's own prefetcher stops at each page, and is slow to follow gaps.
READ_AHEAD = 2048
#: From this length a run is streamed even though its ragged ends go through the cache.
STREAMED_RUN = 1024
#: Elements that LINE and CONVERT handle in one step.
LANES = 32

# What a cast met, numbered as NumPy numbers its floating-point errors.
OVERFLOW, UNDERFLOW, INVALID = 2, 4, 8


class Block(Structure):
    """One call of a kernel: ``rows`` by ``cols`` elements of ``width`` bytes, steps in bytes."""

    _fields_ = words(
        *("target", "target_row", "target_col", "source", "source_row", "source_col"),
        *("rows", "cols", "width", "stream"),
        "distant",  # nonzero if the memory is unlikely to be in cache
    )


class Job(Structure):
    """A table cut into tiles, which are boxes of the whole and the unit of work for a thread."""

    _fields_ = (
        ("table", POINTER(Table)),
        *words("tiles", "threads", "bytes"),
        *words("frugal"),  # set by the caller, and kept if the job is too small to load kernels for
        *words("like_numpy"),  # set by the caller if casts need NumPy's rounding, NaNs and errors
        *words("woven"),  # one kernel call spans many pieces
        *words("stream"),  # long runs bypass the cache
        *words("bands", "batch", "lead"),  # see `schedule.shape_bands`; `bands` is 0 if there are none
        *words("distant"),  # as in a Block
        *words("ahead", "fetched"),  # how many pieces ahead to prefetch, and how many bytes of each
        ("flags", Atomic),
        ("tile", c_int64 * AXES),
    )


class Kernels(Structure):
    """The loaded kernels. RUNS is the first."""

    _fields_ = (
        *words("count", "copy_tile"),
        *words("spared"),  # bytes that tiny calls have copied without their best kernel since one was loaded
        ("keys", c_int64 * MAX_KERNELS),
        ("addresses", c_int64 * MAX_KERNELS),
    )


class Team(Structure):
    """halfcat's own worker threads, and the addresses that parallel work goes through."""

    _fields_ = (
        *words("parallel_for", "take_tasks"),
        *words("for_torch"),  # whether the array that was last described is a tensor
        *words("shunning"),  # calls on NumPy arrays that are yet to keep off torch's threads
        ("busy", Atomic),
        ("seats", Atomic),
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
