"""The structs and keys that Python and the compiled CPU code share."""

from ctypes import POINTER, Structure, c_int64

from halfcat.core.status import KERNEL
from halfcat.core.table import AXES, Table, words
from halfcat.runtime.state import Atomic

MAX_KERNELS = 2048  # more than there are keys

# A kernel's key is its family and four parameters, a byte each.
RUNS, LINE, CONVERT, TRANSPOSE, INTERLEAVE, DEINTERLEAVE = (KERNEL * family for family in range(1, 7))
FAMILY_MASK = KERNEL * 0xFF
FIRST, SECOND, THIRD, FOURTH = PARAMETERS = [KERNEL << 8 * i for i in range(1, 5)]
#: A LINE's key holds its step plus this, to keep the byte positive.
STEP_BIAS = 1
# The side of a transposition whose short rows touch, so that it is read or written as one stream.
PACKED_NEITHER, PACKED_SOURCE, PACKED_TARGET = range(3)

#: From this length a run is streamed even though its ragged ends go through the cache.
STREAMED_RUN = 1024

# What a cast met, numbered as NumPy numbers its floating-point errors.
OVERFLOW, UNDERFLOW, INVALID = 2, 4, 8


class CopyBlock(Structure):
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
    )


class Kernels(Structure):
    """The loaded kernels. RUNS is the first."""

    _fields_ = (
        *words("count", "copy_tile"),
        *words("generic_bytes"),  # copied by tiny calls without their best kernel, since one was loaded
        ("keys", c_int64 * MAX_KERNELS),
        ("addresses", c_int64 * MAX_KERNELS),
    )
