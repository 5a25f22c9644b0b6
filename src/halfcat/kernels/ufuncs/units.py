"""Compiled: the units, one for the drivers and one for each half type."""

from functools import partial
from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import words_at
from halfcat.kernels.ufuncs import calls, elementwise, matrices, products, reductions, tables
from halfcat.kernels.ufuncs.state import FORMULAS


def drivers_unit() -> list[Any]:
    return [
        *(calls.trampoline, calls.enter_ufunc, elementwise.run_elementwise, tables.run_table),
        *(calls.run_task, elementwise.elementwise_part, products.dots_part),
        *(reductions.enter_arg, reductions.reduce_sum, reductions.reduce_extreme),
        *(products.enter_dot, products.run_vecdot, *matrices.DRIVERS),
    ]


def half_unit(kind: int) -> list[Any]:
    definitions = [
        (2, partial(reductions.write_sum, kind)),
        (4, partial(reductions.write_extreme, kind)),
        (4, partial(products.write_dot, kind)),
        (3, partial(products.write_widen, kind)),
        (3, partial(products.write_narrow, kind)),
        *((1, partial(elementwise.write_kernel, kind, *formula)) for formula in FORMULAS),
    ]
    address, count = calls.functions("kernels", definitions), len(definitions)

    @compiled
    def list_kernels(kernels: int) -> int:
        """Fill in a ``HalfKernels``."""
        for i in range(count):
            words_at(kernels)[i] = address(i)
        return 0

    return [list_kernels]
