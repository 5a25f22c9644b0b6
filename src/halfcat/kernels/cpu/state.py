"""The structs and keys that Python and the compiled CPU code share."""

from ctypes import POINTER, Structure, c_int64, c_uint8

from halfcat.core.status import KERNEL
from halfcat.core.table import AXES, Table, words
from halfcat.runtime.state import Atomic

MAX_KERNELS = 2048  # more than there are keys

# A kernel's key is its family and four parameters, a byte each.
RUNS, LINE, CONVERT, TRANSPOSE, SHUFFLE = (KERNEL * family for family in range(1, 6))
# These take a block that spans many pieces.
INTERLEAVE, DEINTERLEAVE = (KERNEL * family for family in range(6, 8))
FAMILY_MASK = KERNEL * 0xFF
FIRST, SECOND, THIRD, FOURTH = PARAMETERS = [KERNEL << 8 * i for i in range(1, 5)]
#: A LINE's key holds its step plus this, to keep the byte positive.
STEP_BIAS = 1
# The side of a transposition whose short rows touch, so that it is read or written as one stream.
PACKED_NEITHER, PACKED_SOURCE, PACKED_TARGET = range(3)

#: From this length a run is streamed even though its ragged ends go through the cache.
STREAMED_RUN = 1024

#: Bounds on a RecordPlan. The picks of a vector's windows stay in registers.
MAX_RECORD_RUNS, MAX_VECTORS, MAX_VECTOR_WINDOWS = 128, 8, 8
#: The bytes that one shuffle gives, those that it picks from, and the pick that gives a zero.
VECTOR_BYTES, WINDOW_BYTES, UNPICKED = 32, 16, 0xFF

# What a cast met, numbered as NumPy numbers its floating-point errors.
OVERFLOW, UNDERFLOW, INVALID = 2, 4, 8


class CopyBlock(Structure):
    """One call of a kernel: ``rows`` by ``cols`` elements of ``width`` bytes, steps in bytes."""

    _fields_ = words(
        *("target", "target_row", "target_col", "source", "source_row", "source_col"),
        *("rows", "cols", "width", "stream"),
        "distant",  # nonzero if the memory is unlikely to be in cache
        "plan",  # for SHUFFLE, the address of a RecordPlan
    )


class Run(Structure):
    """Bytes of a record that are contiguous in the source. The next record's lie ``step`` further on.

    In a block, the first record's are at ``start + scale * block.source``.
    """

    _fields_ = words("start", "scale", "step", "nbytes")


class Window(Structure):
    """Bytes of the source that are shuffled into one vector of a group, and are found as a Run's are."""

    _fields_ = (
        *words("start", "scale", "step"),
        ("picks", c_uint8 * VECTOR_BYTES),  # for each byte of the vector, its place in the window
    )


class RecordPlan(Structure):
    _fields_ = (
        *words("group", "vectors"),  # the records in a group, and the vectors that cover them
        *words("margin"),  # the last records of a row, which windows and vectors would overrun
        *words("run_count"),
        ("runs", Run * MAX_RECORD_RUNS),
        ("counts", c_int64 * MAX_VECTORS),  # of each vector's windows
        ("windows", Window * (MAX_VECTORS * MAX_VECTOR_WINDOWS)),
    )


class Job(Structure):
    """A table cut into tiles, which are boxes of the whole and the unit of work for a thread."""

    _fields_ = (
        ("table", POINTER(Table)),
        *words("tiles", "threads", "bytes"),
        *words("skip_jit"),  # set by the caller, and kept if the job is too small to load kernels for
        *words("like_numpy"),  # set by the caller if casts need NumPy's rounding, NaNs and errors
        *words("interleaved"),  # one kernel call spans many pieces
        *words("stream"),  # long runs bypass the cache
        *words("strip", "lead"),  # a strip is `strip` indices of the axis `lead`; without strips, both are 0
        *words("strip_ahead"),  # how many indices of `lead` ahead the strips are prefetched
        *words("dense"),  # each strip is one run of the whole
        *words("distant"),  # as in a CopyBlock
        *words("ahead", "fetched"),  # how many pieces ahead to prefetch, and how many bytes of each
        ("flags", Atomic),
        ("tile", c_int64 * AXES),
        ("plan", RecordPlan),
    )


class Kernels(Structure):
    """The loaded kernels. RUNS is the first."""

    _fields_ = (
        *words("count", "copy_tile"),
        *words("generic_bytes"),  # copied by tiny calls without their best kernel, since one was loaded
        ("keys", c_int64 * MAX_KERNELS),
        ("addresses", c_int64 * MAX_KERNELS),
    )
