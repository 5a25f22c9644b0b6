"""What Python hands to the builtin of ``hc.optim``."""

from ctypes import Structure
from typing import Any, NamedTuple

from halfcat.core.table import words
from halfcat.kernels.optim.rules import Coefficients, Variant

#: In a variant, the kind of a dtype that the kernels do not take. No tensor has it.
NO_KERNEL = -1


class KernelInfo(Structure):
    """``address`` is 0 until the kernel is loaded. The builtin asks for it with ``~slot``."""

    _fields_ = words("address", "slot", "kind", "grad_kind", "has_first", "has_second", "rowwise")


class Update(NamedTuple):
    """One parameter's step. The builtin reads it as a tuple."""

    kernel: int  # the address of the variant's KernelInfo
    variant: Variant
    coefficients: Coefficients
    key: int  # for stochastic rounding
    weight: Any
    #: The gradient. A dense one has no ``rows``. A sparse one has an entry of ``values`` for each of them,
    #: and a row is as much of the weight, counted in row-major order, as an entry is.
    values: Any
    rows: Any
    #: More rows to update, as if their gradient were zero, or None.
    moving: Any
    #: The moments, or None. With ``rowwise``, the second has one value for each index of the first dim.
    first: Any
    second: Any
