"""The numbers and structs that Python and the compiled math code share."""

from ctypes import Structure, c_int64

from halfcat.core.table import words

ADD, SUB, MUL, DIV, FMOD, REMAINDER, ADD_SCALED, CLAMP, COPY = range(9)
EQ, NE, LT, LE, GT, GE = range(9, 15)
SUM, MEAN, AMIN, AMAX, DOT = range(15, 20)
GATHER, PUT, PUT_ADD, SCATTER_ADD, SCATTER, INDEX_SELECT, INDEX_FILL, INDEX_ADD = range(20, 28)
NONZERO, MERGE, INTERSECT = range(28, 31)
CHECK, LOCATE, GROUP, MATCH = range(31, 35)  # these have no kernels


def _set_of(*operations: int) -> int:
    return sum(1 << operation for operation in operations)


# Sets of operations, with a bit for each.
GATHERING, FILLING = _set_of(GATHER, INDEX_SELECT), _set_of(SCATTER, INDEX_FILL)
ADDING, ON_SLICES = _set_of(SCATTER_ADD, INDEX_ADD, PUT_ADD), _set_of(INDEX_SELECT, INDEX_FILL, INDEX_ADD)
#: As in torch, only these count a negative index from the end.
WRAPPING = _set_of(INDEX_FILL, PUT, PUT_ADD)
SLOW = _set_of(DIV, FMOD, REMAINDER, ADD_SCALED)


def is_in(operation: int, operations: int) -> bool:
    return operations >> operation & 1 != 0


#: A kernel's slot in the table is ``(operation * VARIANTS + variant) * HALF_KINDS + kind - FLOAT16``.
#: A builtin asks for it to be loaded with the status ``~slot``, and for a copy kernel as a join does.
VARIANTS, HALF_KINDS = 6, 2
#: The variant of a formula is which input is a float64 number (1, 2 or none), plus this for a shortcut.
SHORTCUT = 3
SLOTS = (INTERSECT + 1) * VARIANTS * HALF_KINDS


class Kernel(Structure):
    """The functions of one unit, in the order that it lists them. ``main`` is 0 until it is loaded."""

    _fields_ = words("main", "second", "third")


class BackendCalls(Structure):
    """A backend, for code that is compiled once for both."""

    _fields_ = (
        *words("blocked", "describe", "create", "finish"),  # see `halfcat.backends.entries`
        *words("int64", "bool"),  # element codes
        ("has_scalars", c_int64),  # a new result of rank 0 is returned as a scalar
    )
