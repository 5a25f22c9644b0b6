"""The numbers and structs that Python and the compiled gather share."""

from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8

from halfcat.core.table import KIND_MASK, MAX_RANK, words

# What a column makes of its source's rows. All but ROWS are for ragged rows.
ROWS = 0
PADDED = 1
MASK = 2  # 1 for each value and 0 for each place of padding
VALUES = 3  # the rows end to end
PACKED = 4  # the same, as a batch of one sequence
LABELS = 5  # the same in int64, with the fill in place of each row's first value
POSITIONS = 6  # of each packed value within its row
BOUNDS = 7  # 0, and where each packed row that is not empty ends
LONGEST = 8  # the greatest length, as a Python int

#: Integer types that the copy engine only moves, and that a gather also casts. They are numbered from 1.
NARROW_INTEGERS = ("bool", "int8", "int16", "uint16", "uint32")
#: The kernel for such a cast has the slot ``(2 * number + like_numpy) * KINDS + target kind``.
KINDS = KIND_MASK + 1
SLOTS = 2 * (len(NARROW_INTEGERS) + 1) * KINDS
FILL_BYTES = 64


class Shard(Structure):
    """It holds the source's items up to ``stop``. Item ``i`` lies at ``origin + i * step``."""

    _fields_ = words("stop", "origin", "step")


class Source(Structure):
    """``extent`` items, each of ``elements`` elements. An item is a row, or one value of a ragged row."""

    _fields_ = (
        *words("extent", "elements", "dtype_code", "rank"),
        *words("strided"),  # 0 if an item is row-major
        *words("origin", "step"),  # as in a Shard, if there is only one
        *words("shift"),
        ("shards", POINTER(Shard)),
        ("lookup", POINTER(c_int32)),  # at `i >> shift`, a shard at or shortly before that of item i
        ("sizes", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class ColumnPlan(Structure):
    _fields_ = (
        *words("role", "left", "multiple"),
        *words("offsets"),  # the address of a ragged source's, or 0
        *words("dtype_code", "result_code"),  # of the result, in the source's library and in its own
        *words("like_numpy", "slot"),  # `slot` is 0 unless the cast is from a narrow integer
        *words("convert"),  # the kernel that casts, which the builtin looks up
        ("source", POINTER(Source)),
        ("fill", c_uint8 * FILL_BYTES),  # the padding element, repeated
    )


class Span(Structure):
    """A ragged row, checked against its source. ``before`` is the sum of the earlier Spans' lengths."""

    _fields_ = words("start", "length", "before")


class Task(Structure):
    """``count`` rows of one column of one batch. ``rows`` is where their indices or Spans are."""

    _fields_ = (
        ("column", POINTER(ColumnPlan)),
        *words("rows", "count", "target", "length", "flags"),
        *words("part", "parts"),  # a long row is shared among several tasks
    )
