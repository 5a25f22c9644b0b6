"""The copy table as the kernels read it: int64 words without pointers to one another. Steps are in bytes.

An encoded table is a ``Launch``, which stays on the host, and then the words that go to the device:
``FILL_WORDS`` of fill and a ``Box`` for each piece, or a ``Interleave`` and a ``Column`` for each column.
"""

from ctypes import Structure, c_int64, sizeof

from halfcat.core.table import words
from halfcat.kernels.cuda.regimes import REGIMES

#: The widest access of one thread.
VECTOR_BYTES = 16
#: A program has 2 ** LANE_BITS threads. More of them share one search of the table, but idle on a small box.
LANE_BITS = 8
#: What a thread has in flight, within both bounds. More hides latency, and takes registers.
THREAD_BYTES, MAX_REPEAT_BITS = 64, 4
#: A transposed tile is 2 ** SQUARE_BITS elements a side. Larger ones take shared memory.
SQUARE_BITS = 6
#: An interleaved tile's elements, and its most columns. Wider tiles touch more pieces, with fewer rows each.
INTERLEAVED_ELEMENTS, INTERLEAVED_COLUMNS = 4096, 32

#: A box whose source is FILL reads the fill, which is repeated over the table's first FILL_WORDS.
FILL, FILL_WORDS = 0, VECTOR_BYTES // 8
# A box's path is the sum of the elements in one access, SQUARE if it is transposed, and CAST_FROM times
# the kind that it is cast from. Kind OPAQUE means that it is not cast.
SQUARE, CAST_FROM = 32, 64
KERNELS = ("copy_boxes", "interleave")
BOXES, INTERLEAVE = range(len(KERNELS))


def repeat_bits(access_bytes: int) -> int:
    """The log of how many accesses each thread makes. Compiled into both the encoder and the kernel."""
    bits = MAX_REPEAT_BITS
    while access_bytes << bits > THREAD_BYTES:
        bits -= 1
    return bits


class Launch(Structure):
    """Which kernel carries out the table, and its arguments."""

    _fields_ = (
        *words("kernel", "programs", "count", "rank"),
        *words("width", "kind"),  # of the target's elements; the kind is OPAQUE if nothing is cast
        *words("sources"),  # a bit for each kind that is cast from, and for OPAQUE if anything is only moved
        *words("cut", "columns", "whole_vector", "piece_vector"),  # for INTERLEAVE
    )


class Axis(Structure):
    """An axis of a box. ``bits`` of a thread's number are its index within a tile."""

    _fields_ = words("size", "bits", "source_step", "target_step")


class Box(Structure):
    """One strided copy, cut into tiles. The first axis is the one along which each thread repeats."""

    _fields_ = (*words("first_tile", "source", "target", "path", "repeat_bits"), ("axes", Axis * 0))


class Outer(Structure):
    """An axis of an interleaved whole, other than its innermost. They are listed from the inside out."""

    _fields_ = words("size", "step")


class Interleave(Structure):
    _fields_ = (*words("address"), ("axes", Outer * 0))


class Column(Structure):
    """Where one index of the whole's innermost axis lies in its piece, with a step for each ``Outer``."""

    _fields_ = (*words("address", "kind"), ("steps", c_int64 * 0))


class Floors(Structure):
    """For joins and for cuts, the least bytes that each regime takes by default, or 0 if it takes none."""

    _fields_ = (("joins", c_int64 * len(REGIMES)), ("cuts", c_int64 * len(REGIMES)))


LAUNCH_BYTES, AXIS_BYTES, BOX_BYTES = sizeof(Launch), sizeof(Axis), sizeof(Box)
OUTER_BYTES, INTERLEAVE_BYTES, COLUMN_BYTES = sizeof(Outer), sizeof(Interleave), sizeof(Column)
