"""Compiled: an entry for a ufunc's ``Loop`` that shows its calls to the observer."""

from ctypes import c_int64
from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, words_at
from halfcat.jit.system import call, symbol
from halfcat.kernels.observation import HALF_MATH, WatchedLoop
from halfcat.kernels.observer import begin, end, new_visit
from halfcat.kernels.ufuncs.calls import ARGUMENTS, as_loop

the_watched, new_arguments = symbol("halfcat_watched_loops", WatchedLoop), on_stack(c_int64, ARGUMENTS)


@compiled
def observe_loop(a: int, b: int, c: int, d: int, e: int, f: int, address: int) -> int:
    loop, watched, given, visit = as_loop(address), the_watched(), new_arguments(), address_of(new_visit())
    given[0], given[1], given[2], given[3], given[4], given[5] = a, b, c, d, e, f
    position = 0
    while watched[position].loop != address:
        position += 1
    own = watched[position]
    elements = 1 if own.rank else given[own.sizes_at]
    for axis in range(own.rank):
        elements *= words_at(given[own.sizes_at])[axis]
    before = loop.elements
    if begin(visit, HALF_MATH, 2 * elements):
        result = call(own.entry, a, b, c, d, e, f, address)
    else:
        result = call(loop.original, a, b, c, d, e, f, 0)
    end(visit, 1 if loop.elements != before else 0)
    return result


def observed_loops_unit() -> list[Any]:
    return [observe_loop]
