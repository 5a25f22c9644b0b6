"""What compiled code is told about a backend's dtypes."""

from ctypes import Structure, c_int64

from halfcat.core.table import KIND_NAMES

#: Above the number of any dtype that the kernels move. NumPy numbers added dtypes from 256.
NUMBERS = 512
KINDS = len(KIND_NAMES) + 1


class DtypeTable(Structure):
    """Element codes, where 0 stands for what the kernels leave to the backend."""

    _fields_ = (
        ("by_number", c_int64 * NUMBERS),
        ("promoted", c_int64 * (1 << KINDS)),  # by the set of the inputs' kinds
        ("accepted", c_int64 * KINDS),  # by the target's kind, the set of kinds that may be cast to it
    )
